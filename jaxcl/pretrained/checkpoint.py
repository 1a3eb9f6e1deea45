"""Finds a model's files in a folder or on the Hub, and reads its settings and tensors."""

import dataclasses
import hashlib
import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from flax import nnx
from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import RemoteEntryNotFoundError
from huggingface_hub.utils import disable_progress_bars
from safetensors import safe_open

from jaxcl._utils.checks import some_of
from jaxcl._utils.files import reading
from jaxcl.errors import InputError

M = TypeVar("M", bound=nnx.Module)

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SETTINGS = ["config*.json", "*_config.json", "*Pooling/config.json", "modules.json"]


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a model came from.

    Attributes:
        name: Its name on the Hub, or the absolute path of its folder.
        revision: Its commit on the Hub, or None for a folder.
        digests: Pairs of a file that defines the model and its SHA-256, or "" if it is absent.
    """

    name: str
    revision: str | None
    digests: tuple[tuple[str, str], ...]


class Settings(dict[str, Any]):
    """The contents of a JSON file, with errors that name the file and the setting."""

    def __init__(self, values: Mapping[str, Any], path: Path) -> None:
        super().__init__(values)
        self.path = path

    def __missing__(self, name: str) -> Any:
        raise InputError(f"{self.path} lacks the setting {name}.")

    def choice(self, name: str, choices: Collection[Any]) -> Any:
        """Returns a setting, which must be there and must be one of `choices`."""
        if (value := self[name]) not in list(choices):
            raise InputError(
                f"{self.path} has {name}={value!r}, which jaxcl does not implement. It implements "
                f"{', '.join(map(repr, choices))}."
            )
        return value

    def require(self, **fixed: Any) -> None:
        """Raises unless each of these settings is absent, or has the one value given here."""
        for name in fixed.keys() & self.keys():
            self.choice(name, [fixed[name]])


class Checkpoint:
    """The files of one model. Weights are downloaded last, so that a refusal comes quickly."""

    def __init__(self, name_or_folder: str | os.PathLike[str], revision: str | None) -> None:
        self.name, self.revision, self._digests = str(name_or_folder), revision, dict[str, str]()
        if self.name and (folder := Path(name_or_folder).expanduser()).is_dir():
            if revision is not None:
                raise InputError(f"{folder} is a folder, and so has no revision {revision}.")
            self.folder, self.name = folder, str(folder.resolve())
        elif re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", self.name):
            with disable_progress_bars():
                patterns = [*_SETTINGS, "tokenizer.json", _INDEX]
                self.folder = self._fetch(snapshot_download, allow_patterns=patterns)
            self.revision = self.folder.name
        else:
            raise InputError(f"{self.name!r} is neither a folder nor a name on the Hub.")
        self.config = self.settings("config.json")
        self.config.require(auto_map=None, quantization_config=None, pruned_heads={})

    def _fetch(self, download: Callable[..., Any], *file: str, **options: Any) -> Path:
        try:
            return Path(download(self.name, *file, revision=self.revision, **options))
        except RemoteEntryNotFoundError as error:
            raise InputError(f"{self.name} has no {file[0]}, and no pickle is read.") from error
        # The Hub's client passes on the errors of its own HTTP library, whichever that is.
        except Exception as error:
            raise InputError(
                f"{self.name} is no folder, is not in the cache, and cannot be downloaded from the "
                f"Hugging Face Hub ({type(error).__name__}). Check the name and the network, and "
                "run `hf auth login` for a private model. Or run `hf download "
                f"{self.name} --local-dir DIR` on another machine, and give that folder instead."
            ) from error

    def _recorded(self, file: str) -> Path:
        """Returns a file's path, and records its digest for `origin`."""
        with reading(path := self.folder / file), path.open("rb") as stream:
            self._digests[file] = hashlib.file_digest(stream, "sha256").hexdigest()
        return path

    def json(self, file: str, *, optional: bool = False) -> Any:
        """Reads a JSON file. An optional one that is absent gives {}."""
        if optional and not (self.folder / file).exists():
            self._digests[file] = ""
            return {}
        path = self._recorded(file)
        with reading(path):
            return json.loads(path.read_bytes())

    def settings(self, file: str, *, optional: bool = False) -> Settings:
        """Reads a JSON file that holds a table of settings."""
        if not isinstance(values := self.json(file, optional=optional), dict):
            raise InputError(f"{self.folder / file} is not a table of settings.")
        return Settings(values, self.folder / file)

    def origin(self) -> Origin:
        """Identifies the model by the files that have been read."""
        return Origin(self.name, self.revision, tuple(sorted(self._digests.items())))

    def _tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yields each tensor of the single file, or from the shard that the index names for it."""
        index = self.settings(_INDEX)["weight_map"] if (self.folder / _INDEX).exists() else None
        if index and (self.folder / _WEIGHTS).exists() and _WEIGHTS not in index.values():
            raise InputError(f"{self.name} has both {_WEIGHTS} and an index of shards. Remove one.")
        for file in sorted(set(index.values())) if index else [_WEIGHTS]:
            if Path(file).name != file:
                raise InputError(f"The index of {self.name} names {file}, outside its folder.")
            if self.revision:
                self._fetch(hf_hub_download, file)
            path = self._recorded(file)
            with reading(path), safe_open(path, "np") as shard:
                for name in [n for n in index if index[n] == file] if index else shard.keys():
                    yield name, shard.get_tensor(name)

    def fill(self, build: Callable[..., M], renames: Mapping[str, str]) -> M:
        """Builds a model from the checkpoint's tensors, which must match it one to one.

        Args:
            build: Takes `rngs=` and makes the model. It is run on shapes alone.
            renames: Regular expressions and their replacements. In order, they turn a tensor's name
                into its parameter's dotted path, or into "" if the tensor is left out.
        """
        with reading(self.config.path):
            graph, params = nnx.split(nnx.eval_shape(lambda: build(rngs=nnx.Rngs(0))))
        # PyTorch calls a kernel, a scale and a table all "weight".
        unfilled = {
            re.sub(r"\.(kernel|scale|embedding)$", ".weight", ".".join(map(str, path))): (path, p)
            for path, p in nnx.to_flat_state(params)
        }
        for name, tensor in self._tensors():
            key = name
            for pattern, replacement in renames.items():
                key = re.sub(pattern, replacement, key)
            if not key:
                continue
            if key not in unfilled:
                raise InputError(f"{self.name} has a tensor that jaxcl does not implement: {name}.")
            path, param = unfilled.pop(key)
            if path[-1] == "kernel":  # PyTorch has (outputs, inputs, *window).
                tensor = np.moveaxis(tensor, (0, 1), (-1, -2))
            _check_tensor(f"The tensor {name} of {self.name}", tensor, param.shape)
            param.set_value(jnp.asarray(tensor.astype(np.float32, copy=False)))
        if unfilled:
            raise InputError(f"{self.name} has no tensor for {some_of(unfilled, 4)}.")
        return nnx.merge(graph, params)


def _check_tensor(what: str, tensor: np.ndarray, shape: tuple[int, ...]) -> None:
    if tensor.dtype.name not in ("float64", "float32", "float16", "bfloat16"):
        raise InputError(f"{what} is {tensor.dtype}. Quantised weights are not implemented.")
    if tensor.shape != shape:
        raise InputError(f"{what} has the shape {tensor.shape}, but its settings give {shape}.")
    if not np.isfinite(tensor).all():
        raise InputError(f"{what} holds NaN or an infinity.")
