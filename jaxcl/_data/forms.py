"""Converts images and feature vectors of any layout and dtype to the form that a model expects."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from jaxcl._utils.checks import check_choice, check_count, check_unmasked
from jaxcl.errors import DataWarning, InputError

DEFAULT_IMAGE_SIZE = 32
_MAX_CHANNELS = 4
# Fewer examples than this may all be dark by chance, so small values only draw a warning.
_MIN_EXAMPLES_FOR_SCALE = 8
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


class Form(NamedTuple):
    """The shape and scale of a model's inputs. The defaults describe a benchmark's images.

    Attributes:
        shape: The shape of an example: (features,), (height, width) or (height, width, channels).
        is_pixels: Whether the values are scaled to run from 0 to 255.
        kind: The kind of dtype that the training data had: "float", "uint16" or "integer".
        scale: The factor by which values of that kind are multiplied.
        largest: The largest magnitude in the scaled training data.
        typical: The root mean square of the scaled training data.
        channels: The position of the channel axis, "first" or "last", if the user gave it.
    """

    shape: tuple[int, ...]
    is_pixels: bool = True
    kind: str = "integer"
    scale: float = 1.0
    largest: float = 255.0
    typical: float = 100.0
    channels: str | None = None


def chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    """Yields slices of the first axis, so that no temporary array is as large as the data."""
    step = max(1, 2**22 // math.prod(array.shape[1:]))
    return (array[start : start + step] for start in range(0, len(array), step))


def _all_elements(array: np.ndarray, test: Callable[[np.ndarray], np.ndarray]) -> bool:
    return all(test(chunk).all() for chunk in chunks(array))


def _is_whole(array: np.ndarray, *, scale: float = 1) -> bool:
    """Returns whether the scaled values are whole numbers, up to their dtype's rounding error."""
    if array.dtype.kind != "f" and scale == 1:
        return True
    eps = float(np.finfo(array.dtype).eps) if array.dtype.kind == "f" else 0
    tolerance = 0 if scale == 1 else max(1e-3, scale * eps)
    return _all_elements(
        array, lambda x: abs((y := scale * x.astype(np.float64)) - np.rint(y)) <= tolerance
    )


def as_array(name: str, values: Any) -> np.ndarray:
    """Converts inputs or labels to an array."""
    check_unmasked(name, values)
    try:
        return np.asarray(values)
    except ValueError as error:
        raise InputError(f"The examples of {name} differ in shape.") from error


def _as_numbers(name: str, values: Any) -> np.ndarray:
    x = as_array(name, values)
    if x.dtype.kind not in "biuf" or x.ndim not in (2, 3, 4) or not x.size:
        raise InputError(
            f"{name} must be numbers: (n, features), (n, height, width), or images with channels "
            f"first or last. It is {x.dtype} {x.shape}."
        )
    return x


def _channels_last(name: str, x: np.ndarray, channels: str | None) -> np.ndarray:
    """Returns `x`, which must be finite, as (n, features) or (n, height, width, channels)."""
    if x.dtype.kind == "f" and not _all_elements(x, np.isfinite):
        first = next(index for index, row in enumerate(x) if not np.isfinite(row).all())
        raise InputError(f"Example {first} of {name} holds NaN or an infinity. Remove or mend it.")
    if x.ndim < 4:
        return x[..., None] if x.ndim == 3 else x
    if channels is None:
        could_be_first, could_be_last = (x.shape[axis] <= _MAX_CHANNELS for axis in (1, 3))
        if could_be_first == could_be_last:
            raise InputError(
                f"{name} has the shape {x.shape}, so its channels could be first or last. Say "
                "which with --channels=first or --channels=last (in Python, channels=)."
            )
        channels = "first" if could_be_first else "last"
    return np.moveaxis(x, 1, 3) if channels == "first" else x


def reduced_size(size: tuple[int, ...], longest: int) -> tuple[int, ...]:
    """Returns (height, width), reduced in proportion until neither side exceeds `longest`."""
    check_count("image_size", longest)
    reduced = tuple(max(1, round(side * min(1, longest / max(size)))) for side in size)
    if reduced != size and min(reduced) < min(8, longest / 4):
        raise InputError(
            f"Examples of {size[0]} × {size[1]} would shrink to {reduced[0]} × {reduced[1]}. Keep "
            f"them whole with --image_size={max(size)} (in Python, image_size=)."
        )
    return reduced


def resize(image: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Resizes a uint8 or float32 image (height, width, channels) without cropping it."""
    if image.shape[:2] == size:
        return image
    planes = [Image.fromarray(plane) for plane in np.moveaxis(image, 2, 0)]
    resized = (plane.resize((size[1], size[0]), Image.Resampling.BOX) for plane in planes)
    return np.dstack([np.asarray(plane) for plane in resized])


def _is_opaque(x: np.ndarray) -> bool:
    return x.shape[3:] == (4,) and bool(x[..., 3].min() == x.max())


def _dtype_kind(x: np.ndarray) -> str:
    return "float" if x.dtype.kind in "bf" else "uint16" if x.dtype.name == "uint16" else "integer"


def _root_mean_squares(x: np.ndarray) -> np.ndarray:
    """Returns the root mean square of each example."""
    squares = (np.square(chunk, dtype=np.float64).reshape(len(chunk), -1) for chunk in chunks(x))
    return np.sqrt(np.concatenate([rows.mean(axis=1) for rows in squares]))


def _overall(root_mean_squares: np.ndarray) -> float:
    return math.sqrt(np.mean(root_mean_squares**2))


def find_form(
    name: str, values: Any, *, channels: str | None = None, image_size: int = DEFAULT_IMAGE_SIZE
) -> Form:
    """Infers the form from training data. The same images give the same inputs in any dtype."""
    if channels is not None:
        check_choice("channels", channels, ("first", "last"))
    x = _channels_last(name, _as_numbers(name, values), channels)
    x = x[..., :3] if _is_opaque(x) else x
    low, high = float(x.min()), float(x.max())
    if low == high:
        raise InputError(f"Every value of {name} is {low:g}, so there is nothing to learn from.")
    is_unit = low >= 0 and high <= 1 and not _is_whole(x)
    is_bytes, is_16_bit = low >= 0 and 1 < high <= 255, _dtype_kind(x) == "uint16" and high > 255
    if x.ndim == 2 or (x.shape[3] == 1 and 1 in x.shape[1:3]):
        shape: tuple[int, ...] = (x[0].size,)
        is_16_bit = False
        is_unit = is_unit and high == 1 and _is_whole(x, scale=255)
        is_bytes = is_bytes and high == 255 and _is_whole(x)
    else:
        is_grey = x.shape[3] == 3 and _all_elements(x, lambda chunk: chunk == chunk[..., :1])
        shape = (*reduced_size(x.shape[1:3], image_size), 1 if is_grey else x.shape[3])
    scale = 255.0 if is_unit else 1 / 257 if is_16_bit else 1.0
    magnitudes = scale * max(high, -low), scale * _overall(_root_mean_squares(x))
    return Form(
        shape, is_unit or is_bytes or is_16_bit, _dtype_kind(x), scale, *magnitudes, channels
    )


def _scale_factor(name: str, x: np.ndarray, form: Form, *, low: float, high: float) -> float:
    """Returns the factor that puts `x`, with values from `low` to `high`, on the training scale."""
    scale, kind = form.scale, _dtype_kind(x)
    if form.is_pixels and kind != form.kind:
        # Interpolation leaves pixels a little outside their range.
        scale = {"integer": 1, "uint16": 1 / 257, "float": 255 if high <= 1.5 else 1}[kind]
    # Inputs on another scale give wrong predictions, and updates large enough to erase old tasks.
    magnitudes, peak = scale * _root_mean_squares(x), scale * max(high, -low)
    is_large = magnitudes.max() > 10 * form.largest
    is_small = 20 * peak < form.typical
    is_many = len(x) >= _MIN_EXAMPLES_FOR_SCALE
    is_image = form.is_pixels and len(form.shape) > 1
    # Pixels have a fixed range, but a feature may exceed its training range by chance.
    seems_large = peak > 2 * form.largest if is_image else _overall(magnitudes) > 3 * form.largest
    seems_small = is_small or (2 * peak < form.typical and (is_image or is_many))
    is_centred = is_image and low < -high / 4
    what = "pixels from 0 to" if form.is_pixels else "values of up to"
    expected = f"the training data were {what} {form.largest / form.scale:.3g}"
    read_as = "" if scale == form.scale else f", which is read as {scale * high / form.scale:.3g}"
    mismatch = f"{name} runs from {low:.3g} to {high:.3g}{read_as}, but {expected}."
    if is_large or is_centred or (is_small and is_many):
        outlier = f" Example {magnitudes.argmax()} is the largest." if is_large else ""
        raise InputError(f"{mismatch} Put both on the same scale.{outlier}")
    if seems_large or (seems_small and peak):
        DataWarning.emit(f"{mismatch} Check that both are on the same scale.")
    return scale


def _could_be_one_image(x: np.ndarray, *, channels: int) -> bool:
    """Returns whether three axes could be one image that a model with `channels` would take."""
    planes = x[:3] if channels < 4 and _is_opaque(np.moveaxis(x, 0, 2)[None]) else x
    if channels > 1:
        return channels in (len(planes), x.shape[2])
    return len(planes) == 3 and bool((planes == x[0]).all() and planes.min() < planes.max())


def _match_layout(name: str, values: Any, form: Form) -> np.ndarray:
    """Returns the examples in the form's layout. Images may still differ in size or colour."""
    given, is_flat, shape = _as_numbers(name, values), len(form.shape) == 1, (*form.shape, 1)[:3]
    axis = {"first": 1, "last": -1, None: 0}[form.channels]
    has_stated_order = given.shape[axis] == shape[-1] or given.shape[axis] <= _MAX_CHANNELS
    x = _channels_last(name, given, form.channels if has_stated_order else None)
    if x.ndim == 4 and not is_flat:
        could_be_one = given.ndim == 3 and _could_be_one_image(given, channels=shape[2])
        # Grey images suit only a model with one or three channels.
        has_channels_first = (given.shape == (shape[2], *shape[:2]) and shape[2] > 1) or (
            could_be_one and shape[2] not in (1, 3)
        )
        if given.ndim == 3 and (given.shape[2] <= _MAX_CHANNELS < shape[1] or has_channels_first):
            raise InputError(f"{name} has the shape {given.shape}. One image needs a leading axis.")
        if could_be_one:
            DataWarning.emit(
                f"{name} has the shape {given.shape}, and is read as {len(given)} grey images. One "
                "image needs a leading axis. If they are grey images, give them a channel axis."
            )
        x = x[..., :3] if shape[2] < 4 and _is_opaque(x) else x
        if x.shape[3] == shape[2] or {x.shape[3], shape[2]} == {1, 3}:
            return x
    # Colour images are never flattened or unflattened, because the order of their axes is unknown.
    elif x[0].size == math.prod(form.shape) and {*x.shape[3:], *form.shape[2:]} <= {1}:
        return x.reshape(len(x), *(form.shape if is_flat else shape))
    raise InputError(f"{name} has the shape {given.shape}, but the examples were {form.shape}.")


def convert_inputs(name: str, values: Any, form: Form) -> np.ndarray:
    """Converts examples to (n, *form.shape), as uint8 if that is lossless and else as float32."""
    x, shape = _match_layout(name, values, form), (*form.shape, 1)[:3]
    low, high = float(x.min()), float(x.max())
    scale = _scale_factor(name, x, form, low=low, high=high)
    in_range = low >= 0 and scale * high < 255.5
    is_bytes = in_range and _is_whole(x, scale=scale) and (form.is_pixels or x.ndim == 2)

    def convert(chunk: np.ndarray) -> np.ndarray:
        chunk = chunk.astype(np.float32) * np.float32(scale)
        if chunk.shape[3:] == (3,) and shape[2] == 1:
            is_grey = (chunk == chunk[..., :1]).all()
            chunk = chunk[..., :1] if is_grey else chunk @ _LUMA[:, None]
        chunk = np.rint(chunk).astype(np.uint8) if is_bytes else chunk
        if chunk.ndim == 4:
            chunk = np.stack([resize(image, shape[:2]) for image in chunk])
            chunk = np.broadcast_to(chunk, (len(chunk), *shape))
        return chunk

    if not (x.dtype == np.uint8 and is_bytes and x.shape[1:] in (shape, form.shape)):
        x = np.concatenate([convert(chunk) for chunk in chunks(x)])
    return x.reshape(len(x), *form.shape)
