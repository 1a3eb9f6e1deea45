"""The data set that every reader returns, and the checks that the readers share."""

import hashlib
import json
from typing import NamedTuple

import numpy as np

from jaxcl._data.forms import Form, chunks
from jaxcl._data.labels import Label
from jaxcl.errors import InputError


class Examples(NamedTuple):
    """Inputs (n, ...) and class indices (n,). In a benchmark's data set, both are uint8."""

    images: np.ndarray
    labels: np.ndarray

    def take(self, rows: np.ndarray | slice) -> "Examples":
        """Returns the examples that a slice, an array of indices or a mask selects."""
        return Examples(self.images[rows], self.labels[rows])


class Dataset(NamedTuple):
    """The training and test examples of a classification data set.

    Attributes:
        train: The training examples.
        test: The test examples.
        source: A description of the files that were read, without their path.
        classes: For the user's own data, the original label of each class index.
        form: For the user's own data, the shape and scale to which the inputs were converted.
    """

    train: Examples
    test: Examples
    source: str
    classes: tuple[Label, ...] = ()
    form: Form | None = None

    @property
    def input_form(self) -> Form:
        """The shape and scale to which new inputs must be converted."""
        return self.form or Form(self.train.images.shape[1:])

    @property
    def checksum(self) -> str:
        """The first 16 hex digits of the SHA-256 of all inputs and labels, in any file format."""
        digest = hashlib.sha256()
        for array in (*self.train, *self.test):
            for chunk in chunks(array):
                digest.update(np.ascontiguousarray(chunk).data)
        return digest.hexdigest()[:16]

    @property
    def fingerprint(self) -> str:
        """The checksum, extended for the user's own data by the class names and input shape."""
        if self.form is None:
            return self.checksum
        described = json.dumps([self.checksum, self.classes, self.form.shape])
        return hashlib.sha256(described.encode()).hexdigest()[:16]


class Spec(NamedTuple):
    """The shapes and sizes that a published data set has in every file format.

    Attributes:
        title: The data set's name in messages.
        shape: The shape of one image.
        classes: The number of classes.
        counts: The official numbers of training and test images.
        is_resized: Whether its image files may have any size, and are resized to `shape`.
    """

    title: str
    shape: tuple[int, ...]
    classes: int
    counts: tuple[int, int]
    is_resized: bool = False


def checked_images(images: np.ndarray, spec: Spec) -> np.ndarray:
    """Returns the images as uint8 (n, *spec.shape), or raises if they do not match `spec`."""
    if images.shape[1:] == (*spec.shape, 1):
        images = images[..., 0]
    if images.dtype != np.uint8 or images.shape[1:] != spec.shape or not len(images):
        raise InputError(
            f"its images are {images.dtype} {images.shape}, not uint8 "
            f"(n, {', '.join(map(str, spec.shape))}) with n > 0"
        )
    return np.ascontiguousarray(images)


def checked_examples(images: np.ndarray, labels: np.ndarray, spec: Spec) -> Examples:
    """Returns the images and labels as uint8, or raises if they do not match `spec`."""
    images = checked_images(images, spec)
    if labels.shape not in ((len(images),), (len(images), 1)):
        raise InputError(f"it has labels of shape {labels.shape} for {len(images)} images")
    if not np.isin(labels, np.arange(spec.classes)).all():
        raise InputError(f"not all its labels are among the {spec.classes} classes of {spec.title}")
    return Examples(images, labels.ravel().astype(np.uint8))
