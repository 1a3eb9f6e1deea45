"""Shards a model over the devices, and chooses how a step is made to fit their memory."""

from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from flax import nnx

from jaxcl._utils.devices import AXIS
from jaxcl._utils.memory import device_memory
from jaxcl.errors import InputError
from jaxcl.pretrained import LanguageModel

T = TypeVar("T")

# Training holds the weights, Adam's moments and the limit's reference, and in each step the
# gradients and the limit's changes.
_COPIES_TO_TRAIN = 9
# Collecting holds the weights' gradients and a copy, and four sketches of 256 columns.
_COPIES_TO_COLLECT, _SKETCH_COLUMNS = 2, 4 * 256


def make_mesh() -> jax.sharding.Mesh:
    """Returns a mesh of all devices, over which both the batch and the weights are split."""
    return jax.make_mesh((jax.device_count(),), (AXIS,), axis_types=(jax.sharding.AxisType.Auto,))


def shardings(tree: Any, mesh: jax.sharding.Mesh) -> Any:
    """Splits each matrix, or stack of them, along its rows if those divide evenly."""

    def sharding(x: Any) -> jax.NamedSharding:
        is_split = x.ndim > 1 and x.shape[-2] % mesh.size == 0
        return jax.NamedSharding(mesh, jax.P(*[None] * (x.ndim - 2), AXIS) if is_split else jax.P())

    return jax.tree.map(sharding, tree)


def placed(tree: T) -> T:
    """Moves a tree to its `shardings` on the current mesh."""
    return jax.device_put(tree, shardings(tree, jax.sharding.get_mesh()))


class Plan(NamedTuple):
    """The rows of one pass, whether blocks are computed twice, and the bytes on each device."""

    rows: int
    remat: bool
    nbytes: float


def plan(
    model: LanguageModel, *, lora_rank: int | None, shape: tuple[int, int], probed: int
) -> Plan:
    """Returns the fastest way to take a step on (rows, length) tokens that is estimated to fit.

    `probed` is the number of tokens in all probes.

    Raises:
        InputError: If even one row for each device does not.
    """
    design, devices, (rows, length) = model.design, jax.device_count(), shape
    memory = 0.9 * device_memory() / (devices if jax.default_backend() == "cpu" else 1)
    kernels = [x.shape for x in jax.tree.leaves(model.blocks) if x.ndim == 3]
    blocks = sum(np.prod(shape, dtype=float) for shape in kernels) / devices
    weights = sum(x.size for x in jax.tree.leaves(nnx.state(model))) / devices
    sides = design.depth * sum(sum(shape[1:]) for shape in kernels)
    sketches, trained = (
        _SKETCH_COLUMNS * sides,
        lora_rank * sides / devices if lora_rank else blocks,
    )
    collecting = weights + _COPIES_TO_COLLECT * blocks + sketches
    fixed = weights + _COPIES_TO_TRAIN * trained + sketches / 4
    fixed += probed * design.vocabulary
    block = 12 * design.width + 6 * design.hidden + 3 * design.heads * length
    sizes = range(-(-rows // devices), 0, -1)
    for remat, size in [(False, sizes[0]), *((True, size) for size in sizes)]:
        token = (
            design.depth * (design.width if remat else block) + 2 * block + 4 * design.vocabulary
        )
        if (nbytes := 4 * max(collecting, fixed + size * length * token)) <= memory:
            return Plan(size * devices, remat, nbytes)
    advice = f"{'a lower ' if lora_rank else ''}--lora_rank, a lower --max_length"
    raise InputError(
        f"Tuning {model.origin.name} would take about {nbytes / 1e9:,.1f} GB on each of {devices} "
        f"device(s), which have {memory / 1e9:,.1f} GB to spare. Try {advice}, or more devices."
    )
