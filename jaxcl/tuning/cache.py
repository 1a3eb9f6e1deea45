"""Names the folders in which tunes keep work for later ones."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from jaxcl.tuning.rows import Example


def digest(*values: Any) -> str:
    """Identifies JSON data, and the files that it names by their content."""

    def content(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    text = json.dumps(values, default=content)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def cached(kind: str, *identity: Any) -> Path:
    """Returns the folder in the user's cache for what has this `digest`."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return home / "jaxcl" / kind / digest(*identity)


def examples_from(stored: list[Any]) -> list[Example]:
    """Turns lists from JSON back into examples."""
    return [Example(np.array(tokens, np.int32), np.array(scored)) for tokens, scored in stored]
