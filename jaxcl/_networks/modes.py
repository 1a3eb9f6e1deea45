"""Applies a network in training mode, which it recognises by its "dropout" key."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
from jax import Array

from jaxcl._utils.pytrees import PyTree, leaves_by_path


def apply_in_training(
    network: nn.Module, variables: PyTree, *arguments: Any, key: Array, frozen: bool
) -> tuple[Array, Mapping[str, Array]]:
    """Returns the logits, and {path: new value} for the running statistics unless `frozen`."""
    mutable, rngs = [] if frozen else ["batch_stats"], {"dropout": key}
    logits, statistics = network.apply(variables, *arguments, rngs=rngs, mutable=mutable)
    return logits, leaves_by_path(statistics)
