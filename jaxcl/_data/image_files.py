"""Reads a user's image files into one array, at a size that suits them all."""

import collections
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from jaxcl._data.forms import reduced_size, resize
from jaxcl._utils.images import opened, to_rgb
from jaxcl._utils.memory import check_fits
from jaxcl.errors import DataWarning


def typical_size(sizes: Iterable[tuple[int, ...]], *, longest: int) -> tuple[int, ...]:
    """Returns the (height, width) to give all images, with no side above `longest`.

    That is the most common size if over a quarter have it, and else the median of each side. It
    grows if small images, such as placeholders, would cost over a tenth of the others their detail.
    """
    listed = list(sizes)
    count, size = max((count, size) for size, count in collections.Counter(listed).items())
    if 4 * count <= len(listed) or count == 1:
        size = tuple(map(statistics.median_high, zip(*listed, strict=True)))
    chosen = reduced_size(size, longest)
    sides = np.array(listed)
    own_sides = sides * np.minimum(1, longest / sides.max(axis=1, keepdims=True))
    if (is_larger := (own_sides > 2 * np.array(chosen)).any(axis=1)).mean() > 0.1:
        return tuple(map(round, np.maximum(chosen, np.median(own_sides[is_larger], axis=0))))
    return chosen


def read_images(paths: Sequence[Path], size: tuple[int, ...]) -> np.ndarray:
    """Reads image files, resized to (n, *size, 3), as uint8 or, if any has 16 bits, as uint16."""
    advice = "Give a smaller --image_size."
    check_fits(f"{len(paths):,} images", len(paths) * size[0] * size[1] * 3, advice=advice)
    images, animated = [], []
    for path in tqdm(paths, "Reading images", leave=False, disable=None):
        with opened(path) as file:
            # The further frames of a camera's JPEG are previews, and Photoshop's are layers.
            if getattr(file, "is_animated", False) and file.format not in ("MPO", "PSD"):
                animated.append(path)
            images.append(resize(to_rgb(file), size))
    if animated:
        DataWarning.emit(
            f"Only the first frame of {animated[0]} is read ({len(animated):,} such files in all)."
        )
    if any(image.dtype != np.uint8 for image in images):
        levels = (257.0 * image if image.dtype == np.uint8 else image for image in images)
        images = [np.rint(image).astype(np.uint16) for image in levels]
    return np.stack(images)
