"""Reads a tokenizer.json with either major version of `tokenizers`."""

import json
from typing import Any

import tokenizers

from jaxcl._utils.files import reading
from jaxcl.pretrained.checkpoint import Checkpoint


def read_tokenizer(checkpoint: Checkpoint, *, max_length: int | None = None) -> Any:
    """Returns a tokenizer that does not pad, and truncates only to `max_length`.

    A file keeps the padding and truncation of whichever call came before it was saved.
    """
    definition = checkpoint.settings("tokenizer.json")
    truncation = {"max_length": max_length, "strategy": "LongestFirst", "stride": 0}
    definition.update(padding=None, truncation=truncation if max_length else None)
    with reading(definition.path):
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(definition))
        # Version 1 must be compiled. transformers installs version 0, which cannot be.
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
