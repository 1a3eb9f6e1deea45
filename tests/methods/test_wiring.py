"""A method's step is that of the chain which a user would build from the public parts."""

import chex
import jax
import numpy as np
import optax
import pytest

import jaxcl
from jaxcl import methods, transforms
from jaxcl.methods import Step, Variables
from tests import resumable
from tests.common import KEY, init_params, make_task, mlp

PARAMS = init_params()
OLD, NEW = make_task(0, resumable.BASIS[:, :6]), make_task(1, resumable.BASIS[:, 3:9])
# Adam is not linear, so it matters on which side of it a projection stands.
ADAMW = optax.adamw(0.1, eps=0.01, weight_decay=0.1)
# One anchor that weighs all examples alike, so that the key decides nothing.
FIT = {"anchors": 1, "rank": 3, "kernel": "uniform", "bandwidth": 4.0, "sweeps": 200}


def moments():
    return jaxcl.collect_moments(mlp, PARAMS, [OLD.inputs])


def constrained(spaces):
    return jaxcl.constrain(jaxcl.project_gradients(spaces), ADAMW)


def principal(_):
    return constrained(jaxcl.principal_subspaces(moments(), energy=0.9, previous=None))


def damped(plan):
    spaces = jaxcl.principal_subspaces(moments(), energy=0.9, previous=None)
    return optax.chain(ADAMW, transforms.damp_gradients(spaces, plan.importances))


def of_the_task(_):
    return constrained(jaxcl.task_subspaces(moments(), energy=0.9, previous=None)[0])


def local(_):
    samples = jaxcl.collect_samples(KEY, mlp, PARAMS, [OLD.inputs])
    return constrained(jaxcl.local_subspaces(KEY, samples, previous=None, **FIT))


def null(**rule):
    return optax.chain(
        ADAMW,
        jaxcl.project_to_null_space(
            jaxcl.null_spaces(moments(), previous=None, robust=False, **rule)
        ),
    )


def limited(plan):
    # Two curvatures differ by the labels that their keys draw, so the chain takes the method's.
    curvature = jaxcl.collect_curvature(
        KEY, mlp, PARAMS, [OLD.inputs], likelihood="categorical", previous=None
    )
    ours, theirs = (jaxcl.predicted_kl(c, init_params(1)) for c in (curvature, plan.curvature))
    np.testing.assert_allclose(theirs, ours, rtol=0.2)
    return optax.chain(ADAMW, jaxcl.limit_forgetting(plan.curvature, max_estimated_kl=0.002))


# Nothing is released, distilled or pruned, and the scalings start as identities.
CHAINS = {
    "gpm": ({"energy": 0.9}, principal),
    "sgp": ({"energy": 0.9}, damped),
    "trgp": ({"energy": 0.9, "projection_threshold": 0.1}, of_the_task),
    "cuber": ({"energy": 0.9, "correlation_threshold": 0.99}, of_the_task),
    "lmsp": ({**FIT, "correlation_threshold": 1.0}, local),
    "adam_nscl": ({"energy": 0.9}, lambda _: null(energy=0.9)),
    "adns": (
        {"first_factor": 1e3, "distillation_weight": 0.0, "head_epochs": 1},
        lambda _: null(factor=1e3),
    ),
    "lrfr": ({"energy": 0.9, "sparsity": 0.0}, lambda _: null(energy=0.9)),
    "kl_budget": ({"max_kl": 0.002, "every": 1, "batch_size": 32}, limited),
}


def start_second_task(method):
    state = method.before_task(KEY, method.init(PARAMS, OLD), PARAMS, OLD)
    return method.before_task(KEY, method.after_task(KEY, state, PARAMS, OLD), PARAMS, NEW)


def after_a_step_of(chain):
    gradients = jax.jit(jax.grad(methods.Task.loss, argnums=1))(NEW, PARAMS)
    updates, _ = jax.jit(chain.update)(gradients, chain.init(PARAMS), PARAMS)
    return optax.apply_updates(PARAMS, updates)


@pytest.mark.parametrize("name", CHAINS)
def test_a_methods_step_is_that_of_the_public_chain(name):
    options, make_chain = CHAINS[name]
    method = methods.METHODS[name](**options)
    state = start_second_task(method)

    @jax.jit
    def step(plan, variables):
        opt_state = method.step.optimizer(ADAMW).init(variables)
        return method.step.take_step(ADAMW, plan, variables, opt_state, Step(KEY, NEW))[1].params

    ours = step(state.plan, Variables(PARAMS, state.extra))
    chex.assert_trees_all_close(ours, after_a_step_of(make_chain(state.plan)), atol=1e-4)
    for other in (PARAMS, after_a_step_of(ADAMW)):
        assert all(np.abs(ours[path] - other[path]).max() > 0.01 for path in ours)


def test_adns_first_trains_the_head_alone_by_projected_sgd():
    method = methods.adns(**CHAINS["adns"][0], head_learning_rate=1.0, head_batch_size=NEW.size)
    spaces = jaxcl.null_spaces(moments(), factor=1e3, previous=None, robust=False).protected
    chain = optax.chain(jaxcl.project_gradients(spaces, frozen="hidden"), optax.sgd(1.0))
    start = method.start_params(start_second_task(method), PARAMS)
    chex.assert_trees_all_close(start, after_a_step_of(chain), atol=1e-5)
    assert np.abs(start["head"] - PARAMS["head"]).max() > 1e-3
