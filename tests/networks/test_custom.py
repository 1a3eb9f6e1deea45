"""A user's network is given its mode, or the user is told that it is not."""

import flax.linen as nn
import jax
import numpy as np
import pytest

from jaxcl._networks.custom import CustomNetwork, make_body
from jaxcl._networks.layers import apply_in_training
from jaxcl.errors import InputError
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

    @nn.compact
    def __call__(self, x):
        return nn.BatchNorm(not self.train, momentum=0.0)(x)


class OwnStreams(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        if not train:
            return x
        names = ("dropout", "drop_path", "noise")
        first, second, third = (jax.random.normal(self.make_rng(name), x.shape) for name in names)
        return x + (first - second) * (second - third)


class Counts(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        calls = self.variable("counters", "calls", lambda: 0)
        if train:
            calls.value += 1
        return x


def initialized(factory):
    network = CustomNetwork(1, 2, make_body(factory, (2,)))
    return network, jax.jit(network.init)(KEY, INPUTS)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("factory", [IsTraining, UsesAverage, ModeInAField])
def test_the_mode_is_given_under_any_usual_name(factory):
    _, statistics = apply_in_training(*initialized(factory), INPUTS, key=KEY, frozen=False)
    np.testing.assert_allclose(statistics["batch_stats/body/BatchNorm_0/mean"], [3, 4])


def test_a_switch_that_may_be_the_mode_draws_a_warning():
    with pytest.warns(UserWarning, match="never changes `testing`"):
        make_body(UnknownMode, (2,))


def test_streams_of_any_name_draw_independent_numbers_in_each_step():
    network, variables = initialized(OwnStreams)
    first, second = (
        apply_in_training(network, variables, INPUTS, key=key, frozen=False)[0]
        for key in jax.random.split(KEY)
    )
    assert (first != second).all()
    assert (first != network.apply(variables, INPUTS)).all()


def test_a_network_that_changes_another_collection_is_refused():
    with pytest.raises(InputError, match=r'only "batch_stats".*"counters"'):
        apply_in_training(*initialized(Counts), INPUTS, key=KEY, frozen=False)


@pytest.mark.parametrize(
    "layer",
    [lambda: nn.BatchNorm(use_running_average=False), lambda: nn.Dropout(0.5, deterministic=False)],
)
def test_a_network_that_is_always_in_training_is_told_to_take_the_mode(layer):
    network, variables = initialized(lambda: nn.Sequential([layer()]))
    with pytest.raises(ValueError, match="Give its __call__ a parameter `train`"):
        network.apply(variables, INPUTS)
