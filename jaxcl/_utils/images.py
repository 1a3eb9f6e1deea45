"""Decodes image files, in any format of Pillow's, as an image viewer would show them."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.ExifTags import Base

from jaxcl._utils.files import reading
from jaxcl.errors import InputError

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
def opened(path: Path) -> Iterator[Image.Image]:
    """Opens an image file. Any error in the block names the file."""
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
    with opened(path) as file:
        exif, (width, height) = file.getexif(), file.size
        if file.format == "TIFF":  # Pillow's size is rotated already, and the tags are not.
            width, height = exif[Base.ImageWidth], exif[Base.ImageLength]
        return (width, height) if exif.get(Base.Orientation) in _QUARTER_TURNS else (height, width)


def to_rgb(file: Image.Image) -> np.ndarray:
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
