"""Brings images and feature vectors, however they are kept, into the form that a model reads."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxcl._checks import check_choice, check_count

DEFAULT_IMAGE_SIZE = 32
_MOST_CHANNELS = 4
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


class Form(NamedTuple):
    """How a model reads its inputs.

    Attributes:
        shape: One example's: (features,), (height, width) or (height, width, channels).
        is_pixels: Whether the values run from 0 to 255. Other pixels are then scaled to that.
        channels: "first" or "last", if the user had to say.
    """

    shape: tuple[int, ...]
    is_pixels: bool = True
    channels: str | None = None


def chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    """Runs of examples, so that no temporary is as large as the data."""
    step = max(1, 2**22 // math.prod(array.shape[1:]))
    return (array[start : start + step] for start in range(0, len(array), step))


def _everywhere(array: np.ndarray, test: Callable[[np.ndarray], np.ndarray]) -> bool:
    return all(test(chunk).all() for chunk in chunks(array))


def _is_whole(array: np.ndarray, *, scale: float = 1) -> bool:
    """Whether the scaled values are whole numbers, up to the rounding of their own dtype."""
    if array.dtype.kind != "f" and scale == 1:
        return True
    eps = float(np.finfo(array.dtype).eps) if array.dtype.kind == "f" else 0
    tolerance = 0 if scale == 1 else max(1e-3, scale * eps)
    return _everywhere(
        array, lambda x: abs((y := scale * x.astype(np.float64)) - np.rint(y)) <= tolerance
    )


def _laid_out(name: str, values: Any, channels: str | None) -> np.ndarray:
    """Finite numbers (n, features) or (n, height, width, channels)."""
    try:
        x = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"The examples of {name} differ in shape.") from error
    if x.dtype.kind not in "biuf" or x.ndim not in (2, 3, 4) or not x.size:
        raise ValueError(
            f"{name} must be numbers: (n, features), (n, height, width), or that with channels "
            f"first or last. It is {x.dtype} {x.shape}."
        )
    if x.dtype.kind == "f" and not _everywhere(x, np.isfinite):
        first = next(index for index, row in enumerate(x) if not np.isfinite(row).all())
        raise ValueError(f"Example {first} of {name} holds NaN or an infinity.")
    if x.ndim < 4:
        return x[..., None] if x.ndim == 3 else x
    if channels is None:
        could_be_first, could_be_last = (x.shape[axis] <= _MOST_CHANNELS for axis in (1, 3))
        if could_be_first == could_be_last:
            raise ValueError(
                f"{name} has the shape {x.shape}, so its channels could be first or last. Say "
                "which with --channels=first or --channels=last (in Python, channels=)."
            )
        channels = "first" if could_be_first else "last"
    return np.moveaxis(x, 1, 3) if channels == "first" else x


def reduced_size(size: tuple[int, ...], longest: int) -> tuple[int, ...]:
    """(height, width), shrunk in proportion until neither exceeds `longest`."""
    check_count("image_size", longest)
    return tuple(max(1, round(side * min(1, longest / max(size)))) for side in size)


def resize(image: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Scales an image (height, width, channels), uint8 or float32, without cropping it."""
    from PIL import Image

    if image.shape[:2] == size:
        return image
    planes = [Image.fromarray(plane) for plane in np.moveaxis(image, 2, 0)]
    resized = (plane.resize((size[1], size[0]), Image.Resampling.BOX) for plane in planes)
    return np.dstack([np.asarray(plane) for plane in resized])


def _is_opaque(x: np.ndarray) -> bool:
    return x.shape[3:] == (4,) and bool(x[..., 3].min() == x.max())


def find_form(
    name: str, values: Any, *, channels: str | None = None, image_size: int = DEFAULT_IMAGE_SIZE
) -> Form:
    """The form for this training data. All ways to keep the same pictures give the same one."""
    if channels is not None:
        check_choice("channels", channels, ("first", "last"))
    x = _laid_out(name, values, channels)
    low, high = float(x.min()), float(x.max())
    is_unit = 0 <= low <= high <= 1 and not _is_whole(x)
    is_bytes = 0 <= low <= high <= 255 and high > 1
    if x.ndim == 2:
        is_pixels = (high == 255 and is_bytes and _is_whole(x)) or (
            high == 1 and is_unit and _is_whole(x, scale=255)
        )
        return Form(x.shape[1:], is_pixels)
    x = x[..., :3] if _is_opaque(x) else x
    is_grey = x.shape[3] == 3 and _everywhere(x, lambda part: part == part[..., :1])
    shape = (*reduced_size(x.shape[1:3], image_size), 1 if is_grey else x.shape[3])
    return Form(shape, is_unit or is_bytes or x.dtype == np.uint16, channels)


def _scale(name: str, x: np.ndarray, form: Form) -> float:
    """What the values must be multiplied by."""
    low, high = float(x.min()), float(x.max())
    if not form.is_pixels:
        if x.ndim == 4 and x.dtype == np.uint8 and high > 1:
            raise ValueError(f"{name} holds pixels from 0 to 255, which the training data did not.")
        return 1
    if x.dtype == np.uint16 and high > 255:
        return 1 / 257
    # Interpolation leaves pixels a little outside their range.
    scale = 255 if x.dtype.kind in "bf" and high <= 1.5 else 1
    if low < -high / 4 or high * scale > 400:
        raise ValueError(
            f"{name} runs from {low:.3g} to {high:.3g}, but the training data were pixels from 0 "
            "to 255, or floats from 0 to 1."
        )
    return scale


def conform(name: str, values: Any, form: Form) -> np.ndarray:
    """Examples (n, *form.shape): uint8 if that loses nothing, and else float32."""
    x, shape = _laid_out(name, values, form.channels), (*form.shape, 1)[:3]
    given = np.shape(values)
    if x.ndim == 4 and len(form.shape) > 1:
        if len(given) == 3 and given[2] <= _MOST_CHANNELS < shape[1]:
            raise ValueError(f"{name} has the shape {given}. One image needs a leading axis too.")
        x = x[..., :3] if shape[2] < 4 and _is_opaque(x) else x
        fits = x.shape[3] == shape[2] or {x.shape[3], shape[2]} == {1, 3}
    else:
        # Flat colour pixels do not say in which order they are.
        fits = x[0].size == math.prod(form.shape) and (len(form.shape) == 1 or shape[2] == 1)
        x = x.reshape(len(x), *(shape if len(form.shape) > 1 else form.shape)) if fits else x
    if not fits:
        raise ValueError(f"{name} has the shape {given}, but the examples were {form.shape}.")

    scale = _scale(name, x, form)
    in_range = 0 <= scale * float(x.min()) <= scale * float(x.max()) < 255.5
    is_bytes = in_range and _is_whole(x, scale=scale) and (form.is_pixels or x.ndim == 2)

    def converted(part: np.ndarray) -> np.ndarray:
        part = part.astype(np.float32) * np.float32(scale)
        if part.shape[3:] == (3,) and shape[2] == 1:
            is_grey = (part == part[..., :1]).all()
            part = part[..., :1] if is_grey else part @ _LUMA[:, None]
        part = np.rint(part).astype(np.uint8) if is_bytes else part
        if part.ndim == 4:
            part = np.stack([resize(image, shape[:2]) for image in part])
            part = np.broadcast_to(part, (len(part), *shape))
        return part

    if not (x.dtype == np.uint8 and is_bytes and x.shape[1:] in (shape, form.shape)):
        x = np.concatenate([converted(part) for part in chunks(x)])
    return x.reshape(len(x), *form.shape)
