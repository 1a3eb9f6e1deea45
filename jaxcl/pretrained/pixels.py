"""Resizes, crops and normalises images as a model's preprocessor_config.json says."""

import dataclasses
import os
from pathlib import Path

import numpy as np
from PIL import Image

from jaxcl._utils.images import opened, to_rgb
from jaxcl.errors import InputError
from jaxcl.pretrained.checkpoint import Settings

ImageLike = str | os.PathLike[str] | Image.Image | np.ndarray

_MAX_ASPECT_RATIO = 100


@dataclasses.dataclass(frozen=True)
class Preprocessor:
    """Maps an image to a model's input (side, side, 3).

    The image is resized to a square of `resized` pixels or, if it `keeps_aspect`, until its shorter
    side has that many. Its centre is then cropped, and x becomes (x · scale − mean) / std.
    """

    side: int
    resized: int
    keeps_aspect: bool
    resample: int
    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __call__(self, image: ImageLike) -> np.ndarray:
        """Preprocesses a file, a Pillow image, or a uint8 array that is grey, RGB or RGBA."""
        if isinstance(image, str | os.PathLike):
            with opened(Path(image)) as file:
                return self(file)
        if not isinstance(image, Image.Image):
            array = np.asarray(image)
            is_image = array.ndim > 1 and array.shape[2:] in ((), (1,), (3,), (4,))
            if array.dtype != np.uint8 or not is_image or not array.size:
                raise InputError(
                    f"An image must be uint8 (height, width, channels), got {array.dtype} "
                    f"{array.shape}."
                )
            image = Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
        rgb = to_rgb(image)
        image = Image.fromarray(rgb if rgb.dtype == np.uint8 else np.rint(rgb / 257).astype("u1"))
        if self.keeps_aspect and max(image.size) > _MAX_ASPECT_RATIO * min(image.size):
            raise InputError(f"The image is over {_MAX_ASPECT_RATIO} times as long as it is wide.")
        width, height = (
            int(self.resized * side / min(image.size)) if self.keeps_aspect else self.resized
            for side in image.size
        )
        top, left = (height - self.side) // 2, (width - self.side) // 2
        pixels = np.asarray(image.resize((width, height), self.resample), np.float32)
        pixels = pixels[top : top + self.side, left : left + self.side]
        return ((pixels * self.scale - np.array(self.mean)) / np.array(self.std)).astype(np.float32)


def _side(settings: Settings, name: str) -> int:
    """Reads a square's side or a shortest edge, which is a number or a table of them."""
    size = settings[name]
    sides = {k: v for k, v in size.items() if v} if isinstance(size, dict) else {"height": size}
    if len(set(sides.values())) != 1 or sides.keys() - {"height", "width", "shortest_edge"}:
        raise InputError(f"{settings.path} has {name}={size}, and only squares are implemented.")
    return max(sides.values())


def read_preprocessor(settings: Settings, side: int | None) -> Preprocessor:
    """Reads the settings. For another `side` than theirs, the crop keeps its share of the image."""
    named = settings.get("image_processor_type") or settings.get("feature_extractor_type")
    settings["image_processor_type"] = (named or "ViTImageProcessor").removesuffix("Fast")
    kinds = ("ViTImageProcessor", "ViTFeatureExtractor", "BitImageProcessor")
    is_bit = settings.choice("image_processor_type", kinds) == "BitImageProcessor"
    settings.require(do_resize=True, do_rescale=True, do_normalize=True, do_pad=None)
    size, resized = settings["size"], _side(settings, "size")
    own = _side(settings, "crop_size") if settings.get("do_center_crop", is_bit) else resized
    if own > resized:
        raise InputError(f"{settings.path} has a crop_size above its size, which needs padding.")
    if keeps_aspect := "shortest_edge" in size if isinstance(size, dict) else is_bit:
        settings.setdefault("do_center_crop", is_bit)
        settings.require(do_center_crop=True)
    return Preprocessor(
        side or own,
        round(resized * (side or own) / own),
        keeps_aspect,
        settings.get("resample", Image.Resampling.BICUBIC if is_bit else Image.Resampling.BILINEAR),
        settings.get("rescale_factor", 1 / 255),
        *(tuple(np.ravel(settings[name]).tolist()) for name in ("image_mean", "image_std")),
    )
