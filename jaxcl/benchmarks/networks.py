"""The papers' networks."""

import flax.linen as nn
from jax import Array

# PyTorch's default, uniform in ±1/√fan_in, with which the published results were obtained.
_TORCH_INIT = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


class MLP(nn.Module):
    """GPM's network for Permuted MNIST: ReLU layers with no biases, and one shared head."""

    hidden: tuple[int, ...] = (100, 100)
    classes: int = 10

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        """Maps inputs (batch, features) to logits (batch, classes)."""
        for depth, width in enumerate(self.hidden, start=1):
            dense = nn.Dense(width, use_bias=False, kernel_init=_TORCH_INIT, name=f"hidden{depth}")
            inputs = nn.relu(dense(inputs))
        return nn.Dense(self.classes, use_bias=False, kernel_init=_TORCH_INIT, name="head")(inputs)
