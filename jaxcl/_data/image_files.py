"""Decodes a user's image files, in any common format, as an image viewer would show them."""

import collections
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from tqdm import tqdm

from jaxcl._data.dataset import reading
from jaxcl._data.forms import reduced_size, resize
from jaxcl._utils.memory import check_fits

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".pgm", ".ppm", ".tif", ".tiff", ".webp")
_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
_EXIF_ORIENTATION, _QUARTER_TURNS = 0x0112, (5, 6, 7, 8)


def read_size(path: Path) -> tuple[int, int]:
    """Reads an image's (height, width) from its header, allowing for its EXIF rotation."""
    with reading(path), Image.open(path, formats=_FORMATS) as file:
        is_rotated = file.getexif().get(_EXIF_ORIENTATION) in _QUARTER_TURNS
        return (file.width, file.height) if is_rotated else (file.height, file.width)


def _to_rgb(file: Image.Image) -> np.ndarray:
    """Returns an image as uint8 (height, width, 3), upright and on a white background."""
    image = ImageOps.exif_transpose(file)
    # Pillow's own conversion would clip 16-bit values to white.
    if image.mode.startswith("I;16") or (image.mode == "I" and file.format != "TIFF"):
        if 0 < (values := np.asarray(image)).max() < 2**12:
            warnings.warn(
                "Some 16-bit images use at most 12 bits, and lose most of their levels as 8 bits. "
                "An .npz file keeps them all.",
                stacklevel=1,
            )
        image = Image.fromarray(np.rint(values / 257).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("its 32-bit values have no known range; put such images in an .npz file")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("RGB"))


def most_common_size(sizes: Iterable[tuple[int, ...]], *, longest: int) -> tuple[int, ...]:
    """Returns the most common (height, width), reduced to `longest`. The largest wins a tie."""
    counts = collections.Counter(sizes)
    return reduced_size(max(counts, key=lambda size: (counts[size], size)), longest)


def read_images(paths: Sequence[Path], size: tuple[int, ...]) -> np.ndarray:
    """Reads image files and resizes them to `size`, giving uint8 (n, height, width, 3)."""
    advice = "Give a smaller --image_size."
    check_fits(f"{len(paths):,} images", len(paths) * size[0] * size[1] * 3, advice=advice)
    images = np.empty((len(paths), *size, 3), np.uint8)
    for index, path in enumerate(tqdm(paths, "Reading images", leave=False, disable=None)):
        with reading(path), Image.open(path, formats=_FORMATS) as file:
            images[index] = resize(_to_rgb(file), size)
    return images
