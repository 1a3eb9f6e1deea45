"""Records what a tune has taught, so that later tunes of its folder keep that.

The folder may be published, so it gets only a curvature. Examples on which to measure stay in the
user's own cache.
"""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import jaxcl
from jaxcl._utils.files import reading, write_text
from jaxcl.errors import JaxclWarning
from jaxcl.pretrained import LanguageModel
from jaxcl.tuning.cache import cached, examples_from
from jaxcl.tuning.kept import Source
from jaxcl.tuning.rows import Example

FILE_NAME = "jaxcl_curvature.npz"


def _examples_file(folder: Path) -> Path:
    return cached("taught", folder / FILE_NAME) / "examples.json"


def read_examples(model: LanguageModel) -> list[list[Example]]:
    """Returns examples from each earlier tune of the model, if this machine has them."""
    if (
        not (model.folder / FILE_NAME).exists()
        or not (path := _examples_file(model.folder)).exists()
    ):
        return []
    with reading(path):
        return list(map(examples_from, json.loads(path.read_bytes())))


def sources(model: LanguageModel) -> list[Source]:
    """Returns a source for each earlier tune, so that none is diluted by another."""
    if not (tunes := read_examples(model)) and (model.folder / FILE_NAME).exists():
        JaxclWarning.emit(
            "This machine has no examples from the model's earlier tunes, so what they taught is "
            "kept only by its curvature. To measure it as well, give their data as --keep."
        )
    return [Source(f"tune {i}", [(x, 0) for x in one]) for i, one in enumerate(tunes, 1)]


def read_curvature(model: LanguageModel) -> jaxcl.Curvature | None:
    """Returns the curvature that earlier tunes have left in the model's folder."""
    return jaxcl.load(path, params=model) if (path := model.folder / FILE_NAME).exists() else None


def write(folder: Path, curvature: jaxcl.Curvature, tunes: Sequence[list[Example]]) -> Path | None:
    """Writes the record of all tunes so far, and returns any file that holds their examples."""
    jaxcl.save(folder / FILE_NAME, curvature, with_params=False)
    try:
        (path := _examples_file(folder)).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_text(path, json.dumps(tunes, default=np.ndarray.tolist))
    except OSError as error:  # That is no reason to lose the model.
        JaxclWarning.emit(f"A later tune will need this one's data as --keep. {error}")
        return None
    return path
