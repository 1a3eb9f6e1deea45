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
from jaxcl._utils.memory import check_fits
from jaxcl.errors import InputError

M = TypeVar("M", bound=nnx.Module)
Views = Callable[[str, np.ndarray], dict[str, np.ndarray]]

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SMALL_FILES = [
    *("config*.json", "*_config.json", "*Pooling/config.json", "modules.json", _INDEX),
    *("tokenizer.json", "special_tokens_map.json", "chat_template.jinja", "jaxcl_*"),
]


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


def pytorch_views(path: str, array: np.ndarray) -> dict[str, np.ndarray]:
    """Names a parameter as PyTorch does, and views a kernel as (outputs, inputs, *window)."""
    view = np.moveaxis(array, (-1, -2), (0, 1)) if path.endswith(".kernel") else array
    return {re.sub(r"\.(kernel|scale|embedding)$", ".weight", path): view}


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
                self.folder = self._fetch(snapshot_download, allow_patterns=_SMALL_FILES)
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

    def text(self, file: str, *, optional: bool = False) -> str | None:
        """Reads a text file. An optional one that is absent gives None."""
        if optional and not (self.folder / file).exists():
            self._digests[file] = ""
            return None
        path = self._recorded(file)
        with reading(path):
            return path.read_text(encoding="utf-8-sig")

    def json(self, file: str, *, optional: bool = False) -> Any:
        """Reads a JSON file. An optional one that is absent gives {}."""
        text = self.text(file, optional=optional)
        with reading(self.folder / file):
            return {} if text is None else json.loads(text)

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

    def shapes(self, build: Callable[..., M]) -> M:
        """Runs a function that takes `rngs=` and makes a model, with shapes in place of arrays."""
        with reading(self.config.path):
            return nnx.eval_shape(lambda: build(rngs=nnx.Rngs(0)))

    def fill(self, model: M, renames: Mapping[str, str], views: Views = pytorch_views) -> M:
        """Gives a model from `shapes` the checkpoint's tensors, which must match it one to one.

        Args:
            model: The model, which is changed in place.
            renames: Regular expressions and their replacements. In order, they turn a tensor's name
                into that of its view, or into "" if the tensor is left out. Tensors that get the
                same name must be equal.
            views: Maps a parameter's dotted path and its array to the tensors that it consists of.
        """
        params = {".".join(map(str, p)): x for p, x in nnx.to_flat_state(nnx.state(model))}
        check_fits(f"The weights of {self.name}", 4 * sum(x.size for x in params.values()))
        arrays = {path: np.empty(param.shape, np.float32) for path, param in params.items()}
        targets = {name: x for path in arrays for name, x in views(path, arrays[path]).items()}
        filled = set[str]()
        for name, tensor in self._tensors():
            key = name
            for pattern, replacement in renames.items():
                key = re.sub(pattern, replacement, key)
            if not key:
                continue
            if key not in targets or (key in filled and not np.array_equal(targets[key], tensor)):
                raise InputError(f"{self.name} has a tensor that jaxcl does not implement: {name}.")
            _check_tensor(f"The tensor {name} of {self.name}", tensor, targets[key].shape)
            targets[key][...] = tensor
            filled.add(key)
        if missing := [key for key in targets if key not in filled]:
            raise InputError(f"{self.name} has no tensor for {some_of(missing, 4)}.")
        targets.clear()  # Each array is freed as soon as JAX has its copy.
        for path, param in params.items():
            param.set_value(jnp.asarray(arrays.pop(path)))
        return model


def _check_tensor(what: str, tensor: np.ndarray, shape: tuple[int, ...]) -> None:
    if tensor.dtype.name not in ("float64", "float32", "float16", "bfloat16"):
        raise InputError(f"{what} is {tensor.dtype}. Quantised weights are not implemented.")
    if tensor.shape != shape:
        raise InputError(f"{what} has the shape {tensor.shape}, but its settings give {shape}.")
    if not np.isfinite(tensor).all():
        raise InputError(f"{what} holds NaN or an infinity.")
