"""Decodes a user's image files, in any format of Pillow's, as an image viewer would show them."""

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

# Pillow would run Ghostscript on EPS, which IPTC can enclose, and only identifies the others.
_UNREAD_FORMATS = {"EPS", "IPTC", "BUFR", "GRIB", "HDF5", "MPEG", "WMF"}
_QUARTER_TURNS = (5, 6, 7, 8)


def _formats() -> list[str]:
    Image.init()
    return [name for name in Image.OPEN if name not in _UNREAD_FORMATS]


def is_image(path: Path) -> bool:
    """Returns whether a file is named like an image that Pillow or one of its plugins decodes."""
    name = Image.registered_extensions().get(path.suffix.lower())
    return name == "MPO" or name in _formats()  # JPEG's decoder opens MPO.


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles a rotated one.
    with reading(path), path.open("rb") as stream:
        try:
            file = Image.open(stream, formats=_formats())
        except UnidentifiedImageError as error:
            cause = "its format is none of those that jaxcl decodes, whatever its name says"
            raise InputError(f"{cause}, or it is damaged") from error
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
    """Returns (height, width, 3), upright and on white, as uint8 or as 16-bit levels in float32."""
    image = ImageOps.exif_transpose(file)
    # Pillow's own conversion would clip 16-bit values, and it inverts only narrower WhiteIsZero.
    if image.mode.startswith("I;16") or (image.mode == "I" and file.format in ("PNG", "PPM")):
        levels = np.dstack([np.asarray(image, np.float32)] * 3)
        is_inverted = file.getexif().get(Base.PhotometricInterpretation) == 0
        return 65535 - levels if is_inverted and file.format == "TIFF" else levels
    if image.mode in ("I", "F"):
        raise InputError("its 32-bit values have no known range; put such images in an .npz file")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("RGB"))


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
        with _opened(path) as file:
            # The further frames of a camera's JPEG are previews, and Photoshop's are layers.
            if getattr(file, "is_animated", False) and file.format not in ("MPO", "PSD"):
                animated.append(path)
            images.append(resize(_to_rgb(file), size))
    if animated:
        DataWarning.emit(
            f"Only the first frame of {animated[0]} is read ({len(animated):,} such files in all)."
        )
    if any(image.dtype != np.uint8 for image in images):
        levels = (257.0 * image if image.dtype == np.uint8 else image for image in images)
        images = [np.rint(image).astype(np.uint16) for image in levels]
    return np.stack(images)
