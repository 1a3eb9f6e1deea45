"""Transformations that read their subspaces directly, and keep nothing in the optimizer's state."""

import functools

import chex
import jax
import numpy as np
import optax
import pytest

import jaxcl
from jaxcl import transforms
from tests.common import projector
from tests.protected import NEW, OLD, PARAMS, apply_fn, moments, subspaces
from tests.variants import VariantsTest, both_variants

# The share of the first task's input directions of "left" that each transformation lets through,
# and the factor on all other directions.
FACTORS = {"project": (0, 1), "null": (0, 1), "normalized": (0, 6**-0.5), "damp": (0.25, 1)}
INSIDE = projector(np.linalg.qr(PARAMS["embed"][[1, 2]].T)[0])


@functools.cache
def protection(name):
    if name in ("null", "normalized"):
        return jaxcl.null_spaces(moments(OLD), energy=1.0, previous=None)
    return subspaces(OLD)


def build(name, spaces, **options):
    if name == "project":
        return jaxcl.project_gradients(spaces, **options)
    if name == "damp":
        shapes = {path: space.basis.shape for path, space in spaces.layers.items()}
        shares = {path: np.full((*s[:-2], s[-1]), 0.75, "float32") for path, s in shapes.items()}
        return transforms.damp_gradients(spaces, shares, **options)
    return jaxcl.project_to_null_space(spaces, normalize=name == "normalized", **options)


def step(transformation):
    return transformation.update(PARAMS, transformation.init(PARAMS), PARAMS)


@pytest.mark.parametrize("name", FACTORS)
def test_the_updates_are_those_of_the_stateful_form(name):
    @jax.jit
    def both_forms(spaces):
        # A projection's state refines its bases in their last digits, so both forms get those.
        refined = spaces if name == "damp" else build(name, spaces).init(PARAMS).subspaces
        given = {True: refined, False: spaces}
        return [
            [step(build(name, given[flag], stateless=flag, **overrides)) for flag in (True, False)]
            for overrides in ({}, {"free": "bias", "frozen": ["right", "new_head"]})
        ]

    results = jax.device_get(both_forms(protection(name)))
    inside, outside = FACTORS[name]
    expected = (inside * INSIDE + outside * (np.eye(8) - INSIDE)) @ PARAMS["left"]
    for (updates, state), (stateful_updates, _) in results:
        assert state == optax.EmptyState()
        chex.assert_trees_all_close(updates, stateful_updates, atol=1e-7)
        np.testing.assert_allclose(updates["left"], expected, atol=1e-5)
        assert not updates["embed"][OLD].any()
    zeros = [{path for path, u in updates.items() if not u.any()} for (updates, _), _ in results]
    assert zeros == [{"bias"}, {"right", "new_head"}]


class StatelessTest(VariantsTest):
    @both_variants
    def test_subspaces_of_no_task_freeze_nothing(self):
        empty = jaxcl.empty_subspaces(apply_fn, PARAMS, OLD)
        updates, _ = self.call(lambda s: step(jaxcl.project_gradients(s, stateless=True)), empty)
        chex.assert_trees_all_equal(updates, PARAMS)


def test_one_compiled_step_follows_the_subspaces_that_it_is_given():
    def optimizer(spaces):
        return jaxcl.constrain(jaxcl.project_gradients(spaces, stateless=True), optax.adam(0.1))

    traces = []

    @jax.jit
    def train(spaces, state):
        traces.append(None)
        return optimizer(spaces).update(PARAMS, state)

    first = subspaces(OLD)
    state = optimizer(first).init(PARAMS)
    for spaces, seen, unseen in (
        (first, [1, 2], 7),
        (subspaces(NEW, previous=first), [1, 2, 7], 3),
    ):
        updates, state = train(spaces, state)
        changes = PARAMS["embed"] @ np.asarray(updates["left"])
        np.testing.assert_allclose(changes[seen], 0, atol=1e-6)
        assert np.linalg.norm(changes[unseen]) > 1e-2
    assert len(traces) == 1


@pytest.mark.parametrize("name", FACTORS)
def test_replacing_subspaces_that_no_state_holds_raises(name):
    """The old subspaces would otherwise stay in use, and leave the new task unprotected."""
    optimizer = optax.chain(build(name, protection(name), stateless=True), optax.sgd(0.1))
    with pytest.raises(ValueError, match="holds no subspaces"):
        jaxcl.replace_subspaces(optimizer.init(PARAMS), protection(name))


def test_a_state_that_holds_later_subspaces_is_not_ignored():
    later = jaxcl.project_gradients(subspaces(NEW, previous=subspaces(OLD))).init(PARAMS)
    with pytest.raises((TypeError, ValueError), match="stateless"):
        jaxcl.project_gradients(subspaces(OLD), stateless=True).update(PARAMS, later)


def test_the_parameters_are_checked_even_if_init_is_never_called():
    def update(updates, **overrides):
        projection = jaxcl.project_gradients(subspaces(OLD), stateless=True, **overrides)
        return jax.eval_shape(projection.update, updates, optax.EmptyState())

    with pytest.raises(ValueError, match="'adapter' was not there"):
        update({**PARAMS, "adapter": np.ones(3)})
    with pytest.raises(ValueError, match=r"'left' has shape \(8, 9\)"):
        update({**PARAMS, "left": np.ones((8, 9))})
    with pytest.raises(ValueError, match="free='haed' matches none"):
        update(PARAMS, free="haed")


def test_a_mask_that_exposes_a_used_leaf_is_refused():
    projection = jaxcl.project_gradients(subspaces(OLD), stateless=True)
    with pytest.raises(ValueError, match=r"hides \['left'\].*cannot protect"):
        optax.masked(projection, {path: path != "left" for path in PARAMS}).init(PARAMS)


@pytest.mark.parametrize("name", ["normalized", "damp"])
def test_constrain_still_refuses_what_is_no_projection(name):
    with pytest.raises(TypeError, match="true projection"):
        jaxcl.constrain(build(name, protection(name), stateless=True), optax.adam(0.1))


def test_the_type_of_the_subspaces_is_still_checked():
    for name, other in (("project", protection("null")), ("null", protection("null").moments)):
        with pytest.raises(TypeError, match="must be Subspaces"):
            build(name, other, stateless=True)
