import jax
import numpy as np
import pytest

import jaxcl
from jaxcl._networks import architectures
from tests.common import KEY


@pytest.mark.parametrize("network", architectures.NETWORKS[1:])
def test_every_layer_can_be_limited_to_some_examples(network):
    """The papers sample fewer examples in early layers. That needs the batch's axis to be found."""
    model = network(tasks=2, classes=3, width=4)
    inputs = np.zeros((6, 32, 32, 3), "float32"), np.zeros(6, "int32")

    def sample(max_examples):
        return jaxcl.update_samples(
            KEY,
            None,
            lambda params, inputs: model.apply(params, *inputs),
            model.init(KEY, *inputs),
            inputs,
            max_samples=None,
            max_examples=max_examples,
            batch_norm="batch",
        ).layers

    whole, limited = jax.eval_shape(lambda: (sample(None), sample(2)))
    assert len(whole) > 1
    assert {path: 3 * len(limited[path]) for path in whole} == jax.tree.map(len, whole)
