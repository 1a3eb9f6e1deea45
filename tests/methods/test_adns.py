"""AdNS's three changes to Adam-NSCL, each against a NumPy computation of its rule."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import log_softmax, softmax

from jaxcl import methods, training
from jaxcl._networks.layers import cross_entropy
from jaxcl.methods import Step, Task, Variables
from jaxcl.methods.null_space.adns import falling_factor, shared_null_space
from jaxcl.subspaces.basis import project_off
from tests.common import KEY, normal, orthonormal, padded_subspace, projector, unrounded

WIDTH, CLASSES, SIZE = 12, 3, 48
RNG = np.random.default_rng(0)
PARAMS = {
    "hidden": normal(RNG, WIDTH, WIDTH) / 3,
    "scale": 1 + normal(RNG, WIDTH) / 10,
    "heads": normal(RNG, 4, WIDTH, CLASSES) / 3,
}


def features(params, rows):
    return jnp.tanh(rows @ params["hidden"]) * params["scale"]


def multi_head(params, inputs):
    rows, index = inputs
    return jnp.einsum("nf,nfc->nc", features(params, rows), params["heads"][index])


def make_task(index, apply_fn=multi_head):
    """A task whose covariance has the eigenvalues 1, 2, 4, …, in directions of its own."""
    rng = np.random.default_rng(index)
    rows = orthonormal(rng, SIZE, WIDTH) * 2 ** (np.arange(WIDTH) / 2) / 8
    rows = (rows @ orthonormal(rng, WIDTH, WIDTH)).astype(np.float32)
    labels = np.argmax(rows @ normal(rng, WIDTH, CLASSES), axis=1)
    return Task(apply_fn, cross_entropy, (rows, np.full(SIZE, index)), labels)


TASKS = [make_task(index) for index in range(4)]


def after(method, tasks, params=PARAMS):
    state = method.init(params, tasks[0])
    for task in tasks:
        state = method.after_task(KEY, state, params, task)
    return state


def null_projector(state):
    return project_off(state.plan.protected.layers["hidden"], jnp.eye(WIDTH))


def test_the_threshold_falls_linearly_and_then_stays():
    factors = [falling_factor(t, first=20.0, last=5.0, tasks=4) for t in range(1, 7)]
    assert factors == [20, 15, 10, 5, 5, 5]
    assert falling_factor(1, first=20.0, last=5.0, tasks=1) == 20


def test_each_task_shares_its_null_space_at_its_own_threshold_with_the_last():
    method, covariance, basis = (
        methods.adns(first_factor=40.0, last_factor=4.0, tasks=4, max_released=1.0),
        0,
        None,
    )
    sizes = []
    for count, factor in enumerate((40, 28, 16, 4), start=1):
        rows = TASKS[count - 1].inputs[0].astype(np.float64)
        covariance = covariance + rows.T @ rows
        values, vectors = np.linalg.eigh(covariance)
        null = vectors[:, values <= factor * values[0]]
        if basis is not None:
            size = 9 * (basis.shape[1] + null.shape[1]) // 20
            left, singular, _ = np.linalg.svd(np.hstack([basis, null]))
            assert singular[size - 1] - singular[size] > 1e-3  # The answer is unique.
            null = left[:, :size]
        basis, state = null, after(method, TASKS[:count])
        np.testing.assert_allclose(null_projector(state), projector(basis), atol=2e-3)
        sizes.append(basis.shape[1])
    diagnostics = method.report(state).diagnostics
    assert diagnostics["null_sizes"]["hidden"] == sizes
    released = np.trace(projector(basis) @ covariance) / np.trace(covariance)
    assert diagnostics["energy_released"]["hidden"][-1] == pytest.approx(released, rel=1e-2)


def test_a_shared_space_that_releases_much_of_the_last_task_freezes_the_layer():
    # The first task leaves 11 directions free and the second only one, so 5 are shared.
    narrow = TASKS[0].inputs[0] * (np.arange(WIDTH) < 2), TASKS[0].inputs[1]
    wide = normal(RNG, SIZE, WIDTH), TASKS[1].inputs[1]
    tasks = [TASKS[0].replace(inputs=narrow), TASKS[1].replace(inputs=wide)]
    with pytest.warns(
        UserWarning, match=r"'hidden'.* are frozen, because AdNS's shared null space"
    ):
        state = after(methods.adns(first_factor=1.0, last_factor=1.0), tasks)
    assert state.plan.protected.ranks["hidden"] == WIDTH


def test_the_newest_task_is_kept_however_many_came_before():
    def task(columns):
        rows = normal(RNG, SIZE, WIDTH) * np.isin(np.arange(WIDTH), columns) / len(columns) ** 0.5
        rows += 3e-3 * normal(RNG, SIZE, WIDTH)
        return TASKS[0].replace(inputs=(rows, TASKS[0].inputs[1]))

    method = methods.adns(shared_fraction=1.0)
    state = after(method, [task([0])] * 9)
    with pytest.warns(UserWarning, match="shared null space would hold over max_released"):
        state = method.after_task(KEY, state, PARAMS, task(range(1, 11)))
    assert method.report(state).diagnostics["energy_released"]["hidden"][-1] == 0


def test_the_shared_space_stays_in_single_precision_under_x64():
    with jax.enable_x64():
        space = after(methods.adns(), TASKS[:2]).plan.protected.layers["hidden"]
        assert space.basis.dtype == jnp.float32


@pytest.mark.parametrize(("old", "new", "size"), [(10, 10, 9), (3, 4, 3), (1, 1, 0), (12, 0, 5)])
def test_the_shared_space_has_nine_tenths_of_the_mean_dimension(old, new, size):
    spaces = (padded_subspace(orthonormal(RNG, WIDTH, WIDTH - null)) for null in (old, new))
    assert WIDTH - shared_null_space(*spaces, jnp.eye(WIDTH), fraction=0.9)[1] == size


def test_among_directions_that_tie_the_weakest_are_shared():
    old, new = (padded_subspace(np.eye(WIDTH)[:, :rank]) for rank in (2, 8))
    energies = np.float32([9, 9, 1, 6, 2, 5, 3, 4, 0, 0, 0, 0])
    directions, protected = shared_null_space(old, new, np.diag(energies), fraction=0.9)
    shared = np.diag(np.isin(np.arange(WIDTH), [2, 4, 8, 9, 10, 11]))
    np.testing.assert_allclose(projector(directions[:, int(protected) :]), shared, atol=1e-5)


def test_a_step_is_multiplied_by_the_shared_projector_over_the_root_of_its_size():
    method, sgd = (
        methods.adns(normalize=True, distillation_weight=0.0, max_released=1.0),
        optax.sgd(1.0),
    )
    state = method.before_task(KEY, after(method, TASKS[:2]), PARAMS, TASKS[2])
    variables, shared = Variables(PARAMS, None), null_projector(state)
    opt_state = method.step.optimizer(sgd).init(variables)
    moved = method.step.take_step(sgd, state.plan, variables, opt_state, Step(KEY, TASKS[2]))[1]
    gradient = jax.grad(TASKS[2].loss)(PARAMS)["hidden"]
    expected = -np.matmul(shared, gradient) / np.sqrt(np.trace(shared))
    assert np.abs(expected).max() > 1e-3
    np.testing.assert_allclose(moved.params["hidden"] - PARAMS["hidden"], expected, atol=1e-6)


@pytest.mark.parametrize("norm_layers", ["frozen", "ewc", "per_task"])
def test_the_new_head_alone_is_trained_first_by_plain_sgd(norm_layers):
    options = {"head_epochs": 3, "head_learning_rate": 0.5, "head_batch_size": SIZE}
    method = methods.adns(norm_layers=norm_layers, **options)
    task = make_task(1, unrounded(multi_head))
    first = method.before_task(KEY, method.init(PARAMS, TASKS[0]), PARAMS, TASKS[0])
    assert method.start_params(first, PARAMS) is PARAMS

    state = method.before_task(KEY, after(method, TASKS[:1]), PARAMS, task)
    start, heads = method.start_params(state, PARAMS), PARAMS["heads"].copy()
    hidden = np.asarray(unrounded(features)(PARAMS, task.inputs[0]))
    for _ in range(3):
        errors = softmax(hidden @ heads[1], axis=1) - np.eye(CLASSES)[task.labels]
        heads[1] -= 0.5 * hidden.T @ errors / SIZE
    np.testing.assert_allclose(start["heads"][1], heads[1], atol=1e-5)
    others = {**start, "heads": start["heads"].at[1].set(PARAMS["heads"][1])}
    chex.assert_trees_all_equal(others, PARAMS)


def test_a_head_that_old_tasks_share_is_trained_first_only_in_its_null_space():
    def shared_head(params, inputs):
        return inputs[0] @ params["hidden"] @ params["head"]

    params = {"hidden": PARAMS["hidden"], "head": PARAMS["heads"][0]}
    old, new = make_task(0, shared_head), make_task(1, shared_head)
    old = old.replace(inputs=(old.inputs[0] * (np.arange(WIDTH) < 4), old.inputs[1]))
    method = methods.adns(first_factor=5.0, head_epochs=40, head_learning_rate=0.5)
    state = method.before_task(KEY, after(method, [old], params), params, new)
    start = method.start_params(state, params)
    assert new.loss(start) < 0.9 * new.loss(params)
    np.testing.assert_array_equal(start["hidden"], params["hidden"])
    np.testing.assert_allclose(*(shared_head(p, old.inputs) for p in (start, params)), atol=1e-3)


def test_the_loss_gains_the_cross_entropy_from_the_teacher_on_unaugmented_examples():
    method, sgd = methods.adns(distillation_weight=0.7, head_learning_rate=0.5), optax.sgd(0.1)
    task = TASKS[1].replace(augment=lambda key, inputs: (-inputs[0], inputs[1]))
    state = method.before_task(KEY, after(method, TASKS[:1]), PARAMS, task)
    stored = np.asarray(multi_head(method.start_params(state, PARAMS), task.inputs))
    logits = np.asarray(multi_head(PARAMS, task.augmented(KEY).inputs))
    term = -np.sum(softmax(stored / 2, axis=1) * log_softmax(logits / 2, axis=1), axis=1).mean()

    variables = Variables(PARAMS, None)
    opt_state = method.step.optimizer(sgd).init(variables)
    loss = method.step.take_step(sgd, state.plan, variables, opt_state, Step(KEY, task))[3]
    np.testing.assert_allclose(loss, cross_entropy(logits, task.labels) + 0.7 * term, rtol=1e-5)
    # The teacher is as large as the model, and is not kept.
    assert not hasattr(method.after_task(KEY, state, PARAMS, task).plan, "teacher")


def test_the_loop_starts_a_task_from_its_trained_head():
    method = methods.adns(head_epochs=30, head_learning_rate=1.0)
    tasks = [lambda task=task: training.TaskData(task, task) for task in TASKS[:2]]
    schedule = training.Schedule(epochs=1, batch_size=SIZE, learning_rate=1e-9)
    outcome = training.learn_tasks(KEY, method, PARAMS, tasks, schedule=schedule)
    assert outcome.accuracy[1][0] == outcome.accuracy[0][0] < 60
    assert outcome.accuracy[1][1] > 85


@pytest.mark.parametrize(
    "options",
    [{"last_factor": 11.0}, {"shared_fraction": 0.0}, {"temperature": 0.0}, {"head_epochs": 0}],
)
def test_a_wrong_option_is_named(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        methods.adns(**options)
