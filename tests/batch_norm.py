"""Small networks with batch norm. Importing them starts no backend, so a cluster can use them."""

import flax.linen as nn

from jaxcl._networks.layers import Conv, Heads, Norm, dropout, max_pool


class RunningStatistics(nn.Module):
    """One residual block."""

    tasks: int
    classes: int
    width: int

    @nn.compact
    def __call__(self, x, task):
        x = Conv(self.width, 3, 1, 1)(x)
        x += Conv(self.width, 3, 1, 1)(nn.relu(Norm(running=True)(x)))
        x = nn.relu(Norm(running=True, name="last_norm")(x)).mean(axis=(1, 2))
        return Heads(self.tasks, self.classes, name="head")(x, task)


class BatchStatistics(nn.Module):
    """One layer of AlexNet, which normalises by its batch in evaluation too."""

    @nn.compact
    def __call__(self, x, train):
        x = nn.relu(Norm(running=False)(Conv(2, 3)(x)))
        return max_pool(dropout(self.make_rng("dropout"), x, one_in=5) if train else x)
