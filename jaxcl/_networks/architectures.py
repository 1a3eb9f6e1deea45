"""The networks of the papers' benchmarks, and two networks for the user's own data.

All but `MLP` take inputs and a task index, which is a scalar or has one entry per example. Without
an index they have one shared head. They are in training mode, with any dropout switched on, when
they are given a "dropout" key.
"""

from collections.abc import Iterator

import flax.linen as nn
from jax import Array

from jaxcl._networks.layers import Conv, Dense, Norm, apply_head, dropout, max_pool, mean_pool
from jaxcl._utils.checks import check_choice

_HE_INIT = nn.initializers.he_uniform()


class MLP(nn.Module):
    """The Permuted MNIST network of GPM (Saha et al., 2021), with no biases and one shared head."""

    hidden: tuple[int, ...] = (100, 100)
    classes: int = 10

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        """Maps inputs (batch, features) to logits (batch, classes)."""
        for depth, width in enumerate(self.hidden, start=1):
            inputs = nn.relu(Dense(width, name=f"hidden{depth}")(inputs))
        return Dense(self.classes, name="head")(inputs)


class AlexNet(nn.Module):
    """The five-layer AlexNet that GPM uses for CIFAR-100. `width` is the first layer's channels."""

    tasks: int
    classes: int
    width: int = 64

    @nn.compact
    def __call__(self, x: Array, task: Array | None = None) -> Array:
        """Maps images (batch, height, width, channels) to the task's logits (batch, classes)."""

        def normalize_and_drop(x: Array, depth: int, one_in: int) -> Array:
            x = Norm(name=f"norm{depth}")(x)
            if not self.has_rng("dropout"):
                return x
            return dropout(self.make_rng("dropout"), x, one_in=one_in)

        # ReLU commutes with dropout and pooling, and is cheaper after them.
        for depth, (size, one_in) in enumerate([(4, 5), (3, 5), (2, 2)], start=1):
            x = Conv(self.width << depth - 1, size, name=f"layer{depth}")(x)
            x = nn.relu(max_pool(normalize_and_drop(x, depth, one_in)))
        x = x.reshape(len(x), -1)
        for depth in (4, 5):
            x = Dense(32 * self.width, name=f"layer{depth}")(x)
            x = nn.relu(normalize_and_drop(x, depth, 2))
        return apply_head(x, task, self.tasks, self.classes)


def _blocks(width: int) -> Iterator[tuple[str, int, int]]:
    """Yields the name, width and stride of each of ResNet-18's eight residual blocks."""
    for index in range(8):
        yield f"block{index + 1}", width << index // 2, 2 if index in (2, 4, 6) else 1


BLOCK_NAMES = tuple(name for name, _, _ in _blocks(1))


class _Block(nn.Module):
    width: int
    stride: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        y = Norm(name="norm1")(Conv(self.width, 3, self.stride, 1, name="conv1")(x))
        y = Norm(name="norm2")(Conv(self.width, 3, 1, 1, name="conv2")(nn.relu(y)))
        if self.stride > 1:
            x = Norm(name="shortcut_norm")(Conv(self.width, 1, self.stride, name="shortcut")(x))
        return nn.relu(x + y)


class ReducedResNet(nn.Module):
    """The narrow ResNet-18 that GPM uses for 5-Datasets and, with stem stride 2, miniImageNet."""

    tasks: int
    classes: int
    width: int = 20
    stem_stride: int = 1

    @nn.compact
    def __call__(self, x: Array, task: Array | None = None) -> Array:
        """Maps images (batch, height, width, channels) to the task's logits (batch, classes)."""
        x = Conv(self.width, 3, self.stem_stride, 1, name="stem")(x)
        x = nn.relu(Norm(name="stem_norm")(x))
        for name, width, stride in _blocks(self.width):
            x = _Block(width, stride, name=name)(x)
        features = mean_pool(x).reshape(len(x), -1)
        return apply_head(features, task, self.tasks, self.classes)


class _PreActivationBlock(nn.Module):
    width: int
    stride: int
    shortcut: str

    @nn.compact
    def __call__(self, x: Array) -> Array:
        normalized = Norm(running=True, name="norm1")(x)
        y = Conv(self.width, 3, self.stride, 1, name="conv1")(nn.relu(normalized))
        y = Conv(self.width, 3, 1, 1, name="conv2")(nn.relu(Norm(running=True, name="norm2")(y)))
        if self.shortcut == "normalized":
            x = nn.relu(normalized) if self.stride > 1 else normalized
        if self.stride > 1:
            x = Conv(self.width, 1, self.stride, name="shortcut")(x)
        return x + y


class PreActivationResNet(nn.Module):
    """The pre-activation ResNet-18 of Adam-NSCL and LRFR, with running batch norm statistics.

    Attributes:
        tasks: The number of heads.
        classes: The number of outputs of each head.
        width: The number of channels in the first stage.
        shortcut: Whether a shortcut starts after the block's first batch norm ("normalized"), as
            in Adam-NSCL's code, or before it ("plain"), as in LRFR's.
    """

    tasks: int
    classes: int
    width: int = 64
    shortcut: str = "normalized"

    @nn.compact
    def __call__(self, x: Array, task: Array | None = None) -> Array:
        """Maps images (batch, height, width, channels) to the task's logits (batch, classes)."""
        check_choice("shortcut", self.shortcut, ("normalized", "plain"))
        x = Conv(self.width, 3, 1, 1, name="stem")(x)
        for name, width, stride in _blocks(self.width):
            x = _PreActivationBlock(width, stride, self.shortcut, name=name)(x)
        features = nn.relu(Norm(running=True, name="last_norm")(x)).mean(axis=(1, 2))
        return apply_head(features, task, self.tasks, self.classes, use_bias=True)


class ConvNet(nn.Module):
    """A network of three convolutions, a dense layer and a head per task, for any image size.

    It has no biases or batch norm, so every weight can be protected, and a prediction does not
    depend on the other examples in the batch.
    """

    tasks: int
    classes: int
    width: int = 16

    @nn.compact
    def __call__(self, x: Array, task: Array | None = None) -> Array:
        """Maps images (batch, height, width, channels) to the task's logits (batch, classes)."""
        # Larger images get a stride, so that the dense layer's input has at most 4 × 4 positions.
        stride = -(-max(x.shape[1:3]) // 32)
        for depth, step in enumerate((stride, 1, 1), start=1):
            width, name = self.width << depth - 1, f"layer{depth}"
            x = Conv(width, 2 * step + 1, step, step, kernel_init=_HE_INIT, name=name)(x)
            x = nn.relu(max_pool(x) if min(x.shape[1:3]) > 1 else x)
        x = Dense(16 * self.width, kernel_init=_HE_INIT, name="layer4")(x.reshape(len(x), -1))
        return apply_head(nn.relu(x), task, self.tasks, self.classes)


class MLPWithHeads(nn.Module):
    """An MLP for feature vectors: two layers of 16 × `width` units, and a head per task."""

    tasks: int
    classes: int
    width: int = 16

    @nn.compact
    def __call__(self, x: Array, task: Array | None = None) -> Array:
        """Maps inputs (batch, ...), which it flattens, to the task's logits (batch, classes)."""
        x = x.reshape(len(x), -1)
        for name in ("hidden1", "hidden2"):
            x = nn.relu(Dense(16 * self.width, kernel_init=_HE_INIT, name=name)(x))
        return apply_head(x, task, self.tasks, self.classes)


NETWORKS = (MLP, AlexNet, ReducedResNet, PreActivationResNet, ConvNet, MLPWithHeads)
# An example's logits do not depend on the rest of its batch, in either mode.
PER_EXAMPLE_NETWORKS = (ConvNet, MLPWithHeads)
