"""Turns examples into features, with the backbone that a model was made with and no other."""

import collections
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from jaxcl import pretrained
from jaxcl._data.streams.examples import Columns, Example, Kind, Stream
from jaxcl.errors import InputError

PathLike = str | os.PathLike[str]

_IMAGE_BACKBONE = "facebook/dinov2-small"
_ENGLISH_BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"
_MULTILINGUAL_BACKBONE = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
# Texts need many examples at a time, to fill batches of like lengths.
_CHUNK_SIZES = {"images": 64, "text": 2048, "vectors": 1024}


class Inputs(NamedTuple):
    """What a model reads, and how it makes features of that. Vectors have no `origin`."""

    kind: Kind
    width: int
    origin: pretrained.Origin | None
    image_size: int | None
    columns: Columns

    def __str__(self) -> str:
        if self.origin is None:
            names = f" ({', '.join(self.columns.features):.200})" if self.columns.features else ""
            return f"{self.width} features{names}"
        size = f" at {self.image_size} pixels" if self.image_size else ""
        revision = f" (revision {self.origin.revision:.7})" if self.origin.revision else ""
        return f"{self.kind}{size}, through {self.origin.name}{revision}"

    def check_same(self, other: "Inputs") -> None:
        """Raises unless `other` gives the same features. A backbone may have moved."""
        files = [dict(inputs.origin.digests if inputs.origin else ()) for inputs in (self, other)]
        changed = [name for name, digest in files[0].items() if files[1].get(name) != digest]
        names = {self.columns.features, other.columns.features} - {None}
        forms = {(inputs.kind, inputs.width, inputs.image_size) for inputs in (self, other)}
        if changed or len(forms) > 1 or len(names) > 1:
            cause = f" The backbones differ in {', '.join(changed)}." if changed else ""
            raise InputError(f"The model reads {self}, and cannot take {other}.{cause}")


class Extractor(NamedTuple):
    """A model's `Inputs`, with its backbone loaded."""

    inputs: Inputs
    backbone: Any

    @property
    def chunk_size(self) -> int:
        """The number of examples that are in memory at a time."""
        return _CHUNK_SIZES[self.inputs.kind]

    def check(self, stream: Stream) -> None:
        """Raises unless the stream's examples are what the model reads."""
        if stream.kind != self.inputs.kind:
            raise InputError(f"{stream.name} holds {stream.kind}. The model reads {self.inputs}.")
        if stream.kind == "vectors":
            self.inputs.check_same(_vector_inputs(stream))

    def chunks(
        self, examples: Iterable[Example], *, total: int | None = None
    ) -> Iterator[tuple[list[Example], np.ndarray]]:
        """Yields examples with their features (n, width), and shows progress after a second."""
        examples, size = iter(examples), self.chunk_size
        with tqdm(total=total, unit=" examples", delay=1, mininterval=1, leave=False) as bar:
            while chunk := list(itertools.islice(examples, size)):
                values = [example.value for example in chunk]
                yield chunk, self.backbone.embed(values) if self.backbone else np.stack(values)
                bar.update(len(chunk))


def _vector_inputs(stream: Stream) -> Inputs:
    return Inputs("vectors", np.size(next(stream.read()).value), None, None, stream.columns)


def _default_backbone(streams: Sequence[Stream]) -> str:
    if streams[0].kind == "images":
        return _IMAGE_BACKBONE
    texts = (str(x.value) for stream in streams if stream.kind == "text" for x in stream.read())
    is_ascii = collections.Counter(c.isascii() for text in texts for c in text if c.isalpha())
    return _MULTILINGUAL_BACKBONE if is_ascii[False] > is_ascii.total() / 100 else _ENGLISH_BACKBONE


def _load(name: PathLike, revision: str | None, size: int | None, columns: Columns) -> Extractor:
    # On validation data, whole images and the patches' mean each gained about half a point.
    model = pretrained.load(name, revision=revision, image_size=size, crop=False, with_patches=True)
    if isinstance(model, pretrained.LanguageModel):
        raise InputError(f"{name} is a language model, and a backbone must be an encoder.")
    size = model.image_size if isinstance(model, pretrained.ImageEncoder) else None
    kind: Kind = "images" if size else "text"
    return Extractor(Inputs(kind, model.width, model.origin, size, columns), model)


def new_extractor(
    streams: Sequence[Stream], backbone: PathLike | None, image_size: int | None
) -> Extractor:
    """Loads the backbone of a new model, by default one that suits its first data."""
    if (stream := streams[0]).kind == "vectors":
        return reload_extractor(_vector_inputs(stream), backbone, image_size)
    name = _default_backbone(streams) if backbone is None else backbone
    return _load(name, None, image_size, stream.columns)


def reload_extractor(
    inputs: Inputs, backbone: PathLike | None, image_size: int | None = None
) -> Extractor:
    """Loads a model's backbone, from where it was or from `backbone`, and refuses another."""
    if inputs.origin is None:
        if backbone is not None or image_size is not None:
            raise InputError("Feature vectors take neither a backbone nor an image size.")
        return Extractor(inputs, None)
    name = inputs.origin.name if backbone is None else backbone
    is_on_hub = name == inputs.origin.name and not os.path.isdir(name)  # noqa: PTH112
    if is_on_hub and not inputs.origin.revision:
        raise InputError(f"The backbone is no longer in {name}. Give its folder as --backbone.")
    size = inputs.image_size if image_size is None else image_size
    extractor = _load(name, inputs.origin.revision if is_on_hub else None, size, inputs.columns)
    inputs.check_same(extractor.inputs)
    return extractor
