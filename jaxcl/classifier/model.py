"""A classifier in memory: its sums, its classes' names, and its predictions."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcl import head as heads
from jaxcl._data.streams.examples import Columns, Example, Stream
from jaxcl._data.streams.opening import Data, open_stream
from jaxcl.classifier import calibration
from jaxcl.classifier.features import Extractor, Inputs, PathLike, reload_extractor


class Prediction(NamedTuple):
    """The likeliest class of one input.

    Attributes:
        file: The file that held the input.
        row: Its place in that file, from 0.
        label: The class.
        probability: The calibrated probability that this is right.
    """

    file: str
    row: int
    label: str
    probability: float


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Classifier:
    """A model that `learn` has made. It comes from `load`.

    Attributes:
        classes: The classes' names, in natural order.
        head: The sums, with a row for each class.
        inputs: What it reads, and through which backbone. Print it to see.
        digests: (examples,), a hash of each example, by which it is recognised if it comes again.
        owners: (examples,), the index of each one's class.
        losses: The cross-validated loss at each temperature of a grid.
        backbone: Where to load the backbone from, if it has moved.
    """

    classes: tuple[str, ...]
    head: heads.Head
    inputs: Inputs
    digests: np.ndarray
    owners: np.ndarray
    losses: np.ndarray
    backbone: PathLike | None = None

    def __repr__(self) -> str:
        return f"<Classifier of {len(self.classes):,} classes, which reads {self.inputs}>"

    @property
    def counts(self) -> dict[str, int]:
        """The number of examples of each class."""
        return dict(zip(self.classes, self.head.counts.tolist(), strict=True))

    @functools.cached_property
    def _parts(self) -> tuple[Extractor, heads.Scorer]:
        return reload_extractor(self.inputs, self.backbone), heads.solve(self.head)

    def open(self, data: Data, given: Columns, **options: Any) -> Stream:
        """Opens data with this model's columns and classes as the defaults."""
        earlier, kind = self.inputs.columns, self.inputs.kind
        return open_stream(
            data, given=given, earlier=earlier, kind=kind, known=self.classes, **options
        )

    def score(self, streams: Sequence[Stream]) -> Iterator[tuple[Example, np.ndarray]]:
        """Yields each example with its probabilities (classes,)."""
        extractor, scorer = self._parts
        for stream in streams:
            extractor.check(stream)
        examples = (example for stream in streams for example in stream.read())
        for chunk, features in extractor.chunks(examples):
            # Powers of two keep the number of shapes to compile small.
            padded = np.resize(features, (1 << (len(chunk) - 1).bit_length(), self.inputs.width))
            logits = np.asarray(scorer(padded))[: len(chunk)]
            yield from zip(chunk, calibration.probabilities(logits, self.losses), strict=True)

    def probabilities(self, inputs: Any) -> np.ndarray:
        """Returns (n, classes) for a list of texts, image files or images, or for an array."""
        stream = self.open((inputs, None), Columns(), has_labels=False)
        return np.stack([row for _, row in self.score([stream])])

    def predict(self, inputs: Any) -> list[str]:
        """Returns the likeliest class of each input. They are given as for `probabilities`."""
        return [self.classes[index] for index in self.probabilities(inputs).argmax(axis=1)]

    def predict_files(
        self,
        *paths: PathLike,
        text_column: str | None = None,
        feature_columns: Sequence[str] | None = None,
        array: str | None = None,
    ) -> Iterator[Prediction]:
        """Labels images, folders of them, tables or array files, as `jaxcl predict` does.

        The columns default to those that it learnt from. `array` chooses one in an `.npz` file.
        """
        given = Columns.named(None, text_column, feature_columns)
        streams = [self.open(path, given, has_labels=False, array=array) for path in paths]
        for example, row in self.score(streams):
            label = self.classes[row.argmax()]
            yield Prediction(example.file, example.row, label, float(row.max()))
