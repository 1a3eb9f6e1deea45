"""Decodes a user's image files, in any common format, as an image viewer would show them."""

import collections
import contextlib
import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.ExifTags import Base
from tqdm import tqdm

from jaxcl._data.dataset import reading
from jaxcl._data.forms import reduced_size, resize
from jaxcl._utils.memory import check_fits
from jaxcl.errors import DataWarning, InputError

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".pgm", ".ppm", ".tif", ".tiff", ".webp")
_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
_QUARTER_TURNS = (5, 6, 7, 8)


def is_image(path: Path) -> bool:
    """Returns whether a file is named like an image in a supported format."""
    return path.suffix.lower() in SUFFIXES


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles a rotated one.
    with reading(path), path.open("rb") as stream:
        try:
            file = Image.open(stream, formats=_FORMATS)
        except UnidentifiedImageError as error:
            raise InputError(
                f"its format is none of {', '.join(_FORMATS)}, whatever its name says, or it is "
                "damaged"
            ) from error
        with file:
            yield file


def read_size(path: Path) -> tuple[int, int]:
    """Reads an image's (height, width) from its header, allowing for its EXIF rotation."""
    with _opened(path) as file:
        exif, (width, height) = file.getexif(), file.size
        if file.format == "TIFF":  # Pillow's size is rotated already, and the tags are not.
            width, height = exif[Base.ImageWidth], exif[Base.ImageLength]
        return (width, height) if exif.get(Base.Orientation) in _QUARTER_TURNS else (height, width)


def _to_rgb(file: Image.Image) -> np.ndarray:
    """Returns an image as uint8 (height, width, 3), upright and on a white background."""
    image = ImageOps.exif_transpose(file)
    # Pillow's own conversion would clip 16-bit values to white.
    if image.mode.startswith("I;16") or (image.mode == "I" and file.format != "TIFF"):
        if 0 < (values := np.asarray(image)).max() < 2**12:
            DataWarning.emit(
                "Some 16-bit images use at most 12 bits, and lose most of their levels as 8 bits. "
                "An .npz file keeps them all."
            )
        image = Image.fromarray(np.rint(values / 257).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise InputError("its 32-bit values have no known range; put such images in an .npz file")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("RGB"))


def typical_size(
    sizes: Iterable[tuple[int, ...]], *, longest: int, paths: Sequence[Path] = ()
) -> tuple[int, ...]:
    """Returns the (height, width) to give all images, with no side above `longest`.

    That is the most common size if over a quarter have it, and else the median of each side. A
    warning, which names one of any `paths`, says if small images cost the others their detail.
    """
    listed = list(sizes)
    count, size = max((count, size) for size, count in collections.Counter(listed).items())
    if 4 * count <= len(listed) or count == 1:
        size = tuple(map(statistics.median_high, zip(*listed, strict=True)))
    chosen = reduced_size(size, longest)
    sides = np.array(listed)
    own_sides = sides * np.minimum(1, longest / sides.max(axis=1, keepdims=True))
    larger = int((own_sides > 2 * np.array(chosen)).any(axis=1).sum())
    if 10 * larger > len(listed):
        nearest = int(np.abs(sides - size).sum(axis=1).argmin())
        example = f", such as {paths[nearest]}" if paths else ""
        DataWarning.emit(
            f"All images become {chosen[0]} × {chosen[1]}, although {larger:,} of {len(listed):,} "
            f"could keep over twice that height or width. Images of about {size[0]} × {size[1]} "
            f"decided the size{example}. If those are placeholders, remove them."
        )
    return chosen


def read_images(paths: Sequence[Path], size: tuple[int, ...]) -> np.ndarray:
    """Reads image files and resizes them to `size`, giving uint8 (n, height, width, 3)."""
    advice = "Give a smaller --image_size."
    check_fits(f"{len(paths):,} images", len(paths) * size[0] * size[1] * 3, advice=advice)
    images, animated = np.empty((len(paths), *size, 3), np.uint8), []
    for index, path in enumerate(tqdm(paths, "Reading images", leave=False, disable=None)):
        with _opened(path) as file:
            # A camera's JPEG may have further frames, but they are previews.
            if getattr(file, "is_animated", False) and file.format != "MPO":
                animated.append(path)
            images[index] = resize(_to_rgb(file), size)
    if animated:
        DataWarning.emit(
            f"Only the first frame of {animated[0]} is read ({len(animated):,} such files in all)."
        )
    return images
