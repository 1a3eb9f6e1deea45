"""A user's network is given its mode, or the user is told that it is not."""

import flax.linen as nn
import jax
import numpy as np
import pytest

from jaxcl._networks.custom import CustomNetwork, make_body
from jaxcl._networks.layers import apply_in_training
from tests.common import KEY

INPUTS = np.arange(8, dtype=np.float32).reshape(4, 2)


class IsTraining(nn.Module):
    @nn.compact
    def __call__(self, x, is_training=False):
        return nn.BatchNorm(not is_training, momentum=0.0)(x)


class UsesAverage(nn.Module):
    @nn.compact
    def __call__(self, x, use_running_average=True):
        return nn.BatchNorm(use_running_average, momentum=0.0)(x)


class UnknownMode(nn.Module):
    def __call__(self, x, testing=True):
        return x


class ModeInAField(nn.Module):
    train: bool = False

    def __call__(self, x):
        return x


def initialized(factory):
    network = CustomNetwork(1, 2, make_body(factory, (2,)))
    return network, jax.jit(network.init)(KEY, INPUTS)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("factory", [IsTraining, UsesAverage])
def test_the_mode_is_given_under_any_usual_name(factory):
    _, statistics = apply_in_training(*initialized(factory), INPUTS, key=KEY, frozen=False)
    np.testing.assert_allclose(statistics["batch_stats/body/BatchNorm_0/mean"], [3, 4])


@pytest.mark.parametrize(("factory", "name"), [(UnknownMode, "testing"), (ModeInAField, "train")])
def test_a_switch_that_may_be_the_mode_draws_a_warning(factory, name):
    with pytest.warns(UserWarning, match=f"never changes `{name}`"):
        make_body(factory, (2,))


@pytest.mark.parametrize(
    "layer",
    [lambda: nn.BatchNorm(use_running_average=False), lambda: nn.Dropout(0.5, deterministic=False)],
)
def test_a_network_that_is_always_in_training_is_told_to_take_the_mode(layer):
    network, variables = initialized(lambda: nn.Sequential([layer()]))
    with pytest.raises(ValueError, match="Give its __call__ a parameter `train`"):
        network.apply(variables, INPUTS)
