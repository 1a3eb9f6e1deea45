"""A traced state of an earlier task gives only NaN, and a current one is unaffected."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcl
from jaxcl import transforms
from jaxcl._tracing.model import trace_model
from tests.common import padded_subspace

SHAPES = {"table": (3, 2), "full": (2, 4), "half": (4, 2), "bias": (2,), "new_head": (2, 2)}
PARAMS = {name: np.ones(shape, np.float32) for name, shape in SHAPES.items()}
IMPORTANCES = {"full": np.ones(2), "half": np.ones(2)}


def model(params, tokens):
    return params["table"][tokens] @ params["full"] @ params["half"] + params["bias"]


def spaces(tasks):
    """Without the check, the full layer, the bias and the table's rows would all get zeros."""
    layers = {
        "full": padded_subspace(np.eye(2)),
        "half": padded_subspace(np.eye(4)[:, :tasks], capacity=2),
    }
    layout = trace_model(model, PARAMS, np.arange(3)).layout
    return jaxcl.Subspaces(layers, {"table": jnp.ones(3, bool)}, layout, jnp.int32(tasks))


def normalized(protected):
    return jaxcl.project_to_null_space(jaxcl.NullSpaces(protected, None, {}, {}), normalize=True)


def constrained(protected):
    hides_nan = optax.chain(optax.zero_nans(), optax.sgd(-1.0))
    return jaxcl.constrain(jaxcl.project_gradients(protected), hides_nan)


# Each with the update of a row that is not protected.
TRANSFORMS = {
    "projection": (jaxcl.project_gradients, 1),
    "constrain": (constrained, 1),
    "normalize": (normalized, 0.5**0.5),
    "damping": (lambda protected: transforms.damp_gradients(protected, IMPORTANCES), 1),
}


def under_vmap(update, states):
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *states)
    updates = jax.device_get(jax.jit(jax.vmap(update))(stacked))
    return [{path: update[index] for path, update in updates.items()} for index in range(2)]


def under_partial_shard_map(update, states):
    mesh = jax.make_mesh((1, 1), ("data", "model"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
    mapped = jax.shard_map(
        update, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), axis_names={"data"}
    )
    return map(jax.jit(mapped), states)


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize(
    "run",
    [lambda update, states: map(jax.jit(update), states), under_vmap, under_partial_shard_map],
    ids=["jit", "vmap", "shard_map"],
)
def test_only_a_stale_state_poisons_and_it_poisons_every_update(name, run):
    make, size = TRANSFORMS[name]
    old, new = make(spaces(1)), make(spaces(2))
    stale, current = run(
        lambda state: new.update(PARAMS, state, PARAMS)[0], [old.init(PARAMS), new.init(PARAMS)]
    )
    chex.assert_trees_all_equal_shapes_and_dtypes(stale, PARAMS)
    assert all(np.isnan(update).all() for update in stale.values())
    expected = {name: 0 * value for name, value in PARAMS.items()}
    expected["half"][2:], expected["new_head"][:] = size, 1
    chex.assert_trees_all_close(jax.device_get(current), expected)


def test_poisoning_keeps_narrow_floats_and_passes_integers():
    extra = {"narrow": jnp.ones(2, jnp.bfloat16), "count": np.int32(3)}
    extra["no_gradient"] = np.zeros(2, jax.dtypes.float0)
    old, new = (jaxcl.project_gradients(spaces(tasks), free=list(extra)) for tasks in (1, 2))

    @jax.jit
    def update(state):
        updates, _ = new.update({**PARAMS, **extra}, state)
        assert updates["no_gradient"].dtype == jax.dtypes.float0
        return updates["narrow"], updates["count"]

    narrow, count = update(old.init({**PARAMS, **extra}))
    assert (narrow.dtype, count.dtype, count) == (jnp.bfloat16, jnp.int32, 3)
    assert np.isnan(np.float32(narrow)).all()
