"""The library's promise, for every kind of layer: three tasks, three heads, constrained AdamW."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcl
from jaxcl._utils.pytrees import leaves_by_path
from jaxcl.testing import assert_orthonormal, assert_outputs_unchanged
from tests.common import KEY, normal
from tests.models import MODELS, UPGRADED, D
from tests.protected import project

ADAMW = optax.adamw(1e-2, weight_decay=0.1)
NOT_LAYERS = ("bias", "bias_n", "scale", "start")


def with_heads(model):
    """Each example names its head, so that one compiled step serves all three tasks."""
    features = jax.eval_shape(model.apply_fn, model.params, model.inputs(np.random.default_rng(0)))
    heads = normal(np.random.default_rng(0), 3, features.shape[-1], 2)

    def apply_fn(params, inputs):
        features = model.apply_fn(params["body"], inputs["x"])
        return {"features": features, "logits": features @ params["heads"][inputs["task"]]}

    return jax.jit(apply_fn), jax.device_put({"body": model.params, "heads": heads})


@pytest.mark.filterwarnings("error", "ignore::DeprecationWarning", "ignore:No room.*'heads'")
@pytest.mark.parametrize("name", [*MODELS, *UPGRADED])
def test_old_outputs_stay_while_new_tasks_are_learnt(name, request):
    if name in UPGRADED:
        request.getfixturevalue("upgraded_jax")
    model, rng = (MODELS | UPGRADED)[name](), np.random.default_rng(0)
    apply_fn, params = with_heads(model)
    tasks = [{"x": model.inputs(rng), "task": np.int32(task)} for task in range(3)]
    spaces = empty = jaxcl.empty_subspaces(apply_fn, params, tasks[0], max_rank=2 * D)
    optimizer = jaxcl.constrain(jaxcl.project_gradients(empty), ADAMW)

    @jax.jit
    def train(params, opt_state, inputs, targets):
        def loss(params):
            errors = jax.tree.map(optax.l2_loss, apply_fn(params, inputs), targets)
            return sum(map(jnp.mean, errors.values())), errors["features"].mean()

        def step(carry, _):
            gradients, feature_loss = jax.grad(loss, has_aux=True)(carry[0])
            updates, opt_state = optimizer.update(gradients, carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), opt_state), feature_loss

        return jax.lax.scan(step, (params, opt_state), length=200)

    batch_norm = "frozen" if name == "nnx conv and norm" else None
    add_batch = jax.jit(
        lambda params, x: jaxcl.update_moments(None, apply_fn, params, x, batch_norm=batch_norm)
    )
    opt_state, history = optimizer.init(params), []
    for inputs in tasks:
        outputs = apply_fn(params, inputs)
        targets = jax.tree.map(lambda y: np.asarray(y) + normal(rng, *y.shape) / 4, outputs)
        (unconstrained, _), _ = train(params, optimizer.init(params), inputs, targets)
        (params, opt_state), losses = train(params, opt_state, inputs, targets)
        losses = np.asarray(losses)
        assert losses[-1] < 0.7 * losses[0]  # The heads alone cannot lower this loss.
        for old_params, old_inputs in history:
            assert_outputs_unchanged(apply_fn, old_params, params, old_inputs, rtol=1e-4)
            with pytest.raises(AssertionError):
                assert_outputs_unchanged(apply_fn, old_params, unconstrained, old_inputs, rtol=1e-2)
        history.append((params, inputs))
        moments = add_batch(params, inputs)
        spaces = jaxcl.principal_subspaces(moments, energy=1.0, previous=spaces, max_rank=2 * D)
        opt_state = jaxcl.replace_subspaces(opt_state, spaces)

    assert_orthonormal(spaces)
    frozen = [leaf.path for leaf in spaces.layout.leaves if leaf.policy != jaxcl.Policy.PROJECTED]
    assert frozen == [path for path in frozen if path.endswith(NOT_LAYERS)]


@pytest.mark.parametrize(
    "name",
    [
        "linen tied embedding",
        "linen scan of a stack",
        "plain loop over a stack",
        "plain ragged dot",
    ],
)
def test_local_subspaces_protect_groups_and_tables_too(name):
    model = MODELS[name]()
    inputs = model.inputs(np.random.default_rng(0))
    samples = jaxcl.collect_samples(KEY, model.apply_fn, model.params, [inputs[:1], inputs[1:]])
    spaces = jaxcl.local_subspaces(KEY, samples, anchors=2, rank=8, bandwidth=2.0, previous=None)
    step = jax.device_get(project(spaces, model.params))
    assert all(np.any(leaves_by_path(step)[path]) for path in spaces.layers)
    moved = jax.tree.map(np.add, model.params, step)
    assert_outputs_unchanged(jax.jit(model.apply_fn), model.params, moved, inputs)
