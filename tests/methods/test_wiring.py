"""The methods are built from the collectors, rules and transformations that users are given."""

import sys

import jax
import optax
import pytest

import jaxcl
from jaxcl.methods import Step, Variables
from tests import resumable
from tests.common import KEY, init_params, make_task, mlp

PROJECTION = ("project_gradients", "constrain")
NULL_SPACE = ("update_moments", "null_spaces", "project_to_null_space")
PUBLIC_PARTS = {
    "gpm": ("collect_moments", "principal_subspaces", *PROJECTION),
    "sgp": ("collect_moments", "principal_subspaces", "damp_gradients"),
    "trgp": ("collect_moments", "task_subspaces", *PROJECTION),
    "cuber": ("collect_moments", "task_subspaces", *PROJECTION),
    "lmsp": ("collect_samples", "local_subspaces", *PROJECTION),
    "adam_nscl": NULL_SPACE,
    "adns": (*NULL_SPACE, "project_gradients"),
    "lrfr": NULL_SPACE,
    "kl_budget": ("collect_curvature", "limit_forgetting"),
}


def record_calls(monkeypatch, names):
    """Returns a set that gains a public function's name whenever a method's module calls it."""
    called = set()
    modules = [module for name, module in sys.modules.items() if name.startswith("jaxcl.methods.")]
    for name in names:
        public = getattr(jaxcl, name, None) or getattr(jaxcl.transforms, name)

        def recorded(*args, name=name, public=public, **options):
            called.add(name)
            return public(*args, **options)

        for module in modules:
            if getattr(module, name, None) is public:
                monkeypatch.setattr(module, name, recorded)
    return called


@pytest.mark.parametrize("name", PUBLIC_PARTS)
def test_a_method_calls_the_public_parts(name, monkeypatch):
    called = record_calls(monkeypatch, PUBLIC_PARTS[name])
    method, params, sgd = resumable.RUNS[name][0], init_params(), optax.sgd(0.1)
    # A new function, so that no earlier test's trace is reused.
    task = make_task(0, resumable.BASIS[:, :4], apply_fn=lambda params, x: mlp(params, x))
    state = method.before_task(KEY, method.init(params, task), params, task)
    state = method.before_task(KEY, method.after_task(KEY, state, params, task), params, task)
    variables = Variables(params, state.extra)
    opt_state = method.step.optimizer(sgd).init(variables)
    jax.eval_shape(
        lambda: method.step.take_step(sgd, state.plan, variables, opt_state, Step(KEY, task))
    )
    assert called == set(PUBLIC_PARTS[name])
