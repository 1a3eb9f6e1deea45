"""The LMSP paper's Theorems 1 and 2 on two quadratics, Lᵢ(w) = ½‖w − targetᵢ‖².

docs/lmsp.md explains the counter-examples. Training starts at w = 0, where gᵢ = −targetᵢ.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcl
from jaxcl.methods import Step, Task, Variables
from jaxcl.methods.projection.step import CONSTRAINED_STEP, Constraint, Release
from tests.common import KEY

H = 2.0  # Each loss is H/2-smooth.
B = 4.0  # Bounds every gradient on the paths below.
GAMMA = 0.5
LOCAL, GLOBAL, NOTHING = np.eye(2)[:1], np.eye(2), np.zeros((1, 2))


def protect(rows):
    moments = jaxcl.collect_moments(lambda w, x: x @ w, jnp.zeros((2, 1)), [np.float32(rows)])
    return jaxcl.principal_subspaces(moments, energy=1.0, previous=None)


def loss(w, target):
    return jnp.sum((jnp.ravel(w) - jnp.asarray(target)) ** 2) / 2


def descend(plan, target, rate, steps):
    """The iterates of learning `target` under a constraint."""
    task = Task(lambda w, _: w, loss, None, jnp.asarray(target, jnp.float32))
    variables, sgd = Variables(jnp.zeros((2, 1)), {}), optax.sgd(rate)
    state = CONSTRAINED_STEP.optimizer(sgd).init(variables)

    def step(variables, _):
        return CONSTRAINED_STEP.take_step(sgd, plan, variables, state, Step(KEY, task))[
            1
        ], variables

    return jax.lax.scan(step, variables, length=steps + 1)[1].params


def joint_losses(rows, old, new, rate, steps):
    iterates = descend(Constraint(protect(rows)), new, rate, steps)
    return np.array([loss(w, old) + loss(w, new) for w in iterates])


def allowed_rate(old, new, steps):
    """Checks the theorems' conditions on λ₁, and returns their largest step size."""
    free_old, free_new = abs(old[1]), abs(new[1])
    share = ratio = abs(new[0]) / np.linalg.norm(new)  # λ₁ and λ₃: the global space is the plane.
    rate = min(1 / H, GAMMA * free_old / (H * B * steps))
    assert share**2 >= 1 - 2 * (2 * free_new - free_old) / (GAMMA**2 * free_old)
    assert share**2 >= 1 - (1 - ratio**2) * (2 + rate * H) * share**2 / (1 + 2 * rate * H)
    return rate


NEW, AGREEING, OPPOSED = (3.0, 1.0), (0.0, 1.9), (0.0, -1.9)


def test_theorem_1_the_joint_loss_falls_when_the_free_gradients_agree():
    losses = joint_losses(LOCAL, AGREEING, NEW, allowed_rate(AGREEING, NEW, 10), 10)
    assert np.all(np.diff(losses) < 0)


def test_theorem_1_counter_example_opposed_free_gradients_raise_the_joint_loss():
    losses = joint_losses(LOCAL, OPPOSED, NEW, allowed_rate(OPPOSED, NEW, 10), 10)
    assert np.all(np.diff(losses) > 0)


def test_theorem_1_counter_example_the_limit_is_not_the_joint_optimum():
    limit = descend(Constraint(protect(LOCAL)), NEW, 1 / H, 60)[-1]
    np.testing.assert_allclose(limit.ravel(), [0, 1], atol=1e-5)
    optimum = np.add(AGREEING, NEW) / 2
    assert (
        loss(limit, AGREEING) + loss(limit, NEW) > loss(optimum, AGREEING) + loss(optimum, NEW) + 2
    )


@pytest.mark.parametrize(("old", "local_wins"), [(AGREEING, True), (OPPOSED, False)])
def test_theorem_2_a_local_step_beats_a_global_one_only_if_the_gradients_agree(old, local_wins):
    rate = allowed_rate(old, NEW, 1)
    local, whole = (joint_losses(rows, old, NEW, rate, 1)[-1] for rows in (LOCAL, GLOBAL))
    assert (local < whole) == local_wins


@pytest.mark.parametrize(
    ("old", "steps", "improves"), [((2.0, 1.0), 5, True), ((0.1, 1.0), 1, False)]
)
def test_theorem_2_regime_3_helps_the_old_task_only_if_the_correlation_is_strong(
    old, steps, improves
):
    new = (3.0, 0.0)
    assert np.dot(old, new) > 0
    space = protect(LOCAL).layers[""]
    released = {"": Release(space, space.basis[None], jnp.zeros((2, 1)))}
    plan = Constraint(protect(NOTHING), released=released, penalty_weight=0.1)
    rate = 4 * abs(old[1]) / (H * B * steps**1.5)
    iterates = descend(plan, new, rate, steps)
    assert (loss(iterates[-1], old) < loss(iterates[0], old)) == improves
