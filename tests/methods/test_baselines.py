"""Each baseline's defining rule, against values worked out without it."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxcl import methods, training
from jaxcl._networks.architectures import AlexNet, PreActivationResNet
from jaxcl.methods import Step, Task, Variables
from jaxcl.methods.replay.buffer import Buffer, offer
from tests import resumable
from tests.common import KEY, WIDTH, init_params, make_task, mlp, unrounded
from tests.made_up import image_stream

SCHEDULE = training.Schedule(epochs=3, batch_size=8, learning_rate=0.1)


def linear(params, inputs):
    return inputs @ params["w"]


def half_square(outputs, labels):
    return optax.l2_loss(outputs[:, 0], labels).mean()


def regression(inputs, labels):
    return Task(linear, half_square, jnp.array(inputs, float), jnp.array(labels, float))


def weights(*values):
    return {"w": jnp.array(values, float)[:, None]}


def after(method, *finished):
    """The state after tasks that are given as (task, the parameters that it ended with)."""
    state = method.init(*finished[0][::-1])
    for task, params in finished:
        state = method.after_task(KEY, method.before_task(KEY, state, params, task), params, task)
    return state


def take_step(method, state, params, batch, optimizer=None):
    """The plan and the variables after one step, by default of SGD at rate 1."""
    optimizer, variables = optimizer or optax.sgd(1.0), Variables(params, state.extra)
    opt_state = method.step.optimizer(optimizer).init(variables)
    return method.step.take_step(optimizer, state.plan, variables, opt_state, Step(KEY, batch))[:2]


jitted_step = jax.jit(take_step, static_argnums=(0, 4))


def penalty(method, state, params):
    return float(method.step.penalty(state.plan, Variables(params, state.extra), None))


def test_ewc_takes_the_mean_fisher_information_and_the_last_weights():
    # The examples' gradients are (−1, 0) and (0, −4), and then (6, 0) twice.
    first = regression([[1, 0], [0, 2]], [1, 2]), weights(0, 0)
    second = regression([[2, 0], [2, 0]], [-1, -1]), weights(1, 1)
    method = methods.ewc(weight=10.0, batch_size=1)
    fisher = (np.array([1, 16]) / 2 + [36, 0]) / 2
    assert penalty(method, after(method, first, second), weights(2, 4)) == 5 * fisher @ [1, 9]
    in_pairs = methods.ewc(weight=10.0, batch_size=2)
    assert penalty(in_pairs, after(in_pairs, first), weights(1, 1)) == 5 * (0.5**2 + 2**2)


def test_ewc_clips_the_gradient():
    method, task = methods.ewc(max_norm=5.0), regression([[3, 4]], [100])
    _, variables = take_step(method, method.init(weights(0, 0), task), weights(0, 0), task)
    chex.assert_trees_all_close(variables.params, weights(3, 4))


def test_mas_sums_the_outputs_sensitivity_whatever_the_labels():
    # ∂(wᵀx)²/∂w = 2 (wᵀx) x is (6, 12) and (−2, 4), and then twice (0, 8).
    first = regression([[1, 2], [1, -2]], [5, 7]), weights(1, 1)
    second = regression([[0, 2], [0, 2]], [0, 0]), weights(0, 1)
    method = methods.mas(weight=2.0, batch_size=1)
    importance = np.array([6 + 2, 12 + 4]) / 2 + [0, 8]
    assert penalty(method, after(method, first, second), weights(1, 3)) == 2 * importance @ [1, 4]


def test_sgp_adds_up_importances_and_damps_by_them():
    method, start = methods.sgp(alpha=1.0, energy=1.0), weights(0, 0, 0)
    first, second = (
        regression([[4, 0, 0], [0, 1, 0]], [0, 0]),
        regression([[0, 1, 0], [0, 0, 4]], [0, 0]),
    )
    # 2 s / (s + 4) is 1 for s = 4, and 0.4 for s = 1.
    for tasks, free in (([first], [0, 0.6, 1]), ([first, second], [0, 0.2, 0])):
        state = after(method, *((task, start) for task in tasks))
        _, variables = take_step(method, state, start, regression([[1, 1, 1]], [1]))
        chex.assert_trees_all_close(variables.params, weights(*free), atol=1e-6)


def test_sgps_fast_path_equals_its_plain_step():
    method, tasks = methods.sgp(alpha=1.0), resumable.stream(3)
    fast, plain = (
        training.learn_tasks(KEY, method, init_params(), tasks, schedule=SCHEDULE, fast=fast).params
        for fast in (True, False)
    )
    chex.assert_trees_all_close(fast, plain, atol=1e-4)


def test_owm_updates_its_projector_before_the_step_and_anneals_alpha():
    method, task = methods.owm(alpha=0.25, annealing_epochs=1), regression([[2, 0]], [1])
    state = method.before_task(KEY, method.init(weights(0, 0), task), weights(0, 0), task)
    plan, variables = take_step(method, state, weights(0, 0), task)
    chex.assert_trees_all_close(variables.params, weights(2 / (1 + 4), 0))
    plan, _ = take_step(method, state.replace(plan=plan), weights(0, 0), task)
    np.testing.assert_allclose(plan.inverses["w"], np.diag([1 / (1 + 4 + 16), 1]), atol=1e-6)


# At w = 0 their gradients are (−1, 0, 0), (0, −1, 0) and, for the new batch, (2, −2, −2).
OLD = [(regression([row], [1]), weights(0, 0, 0)) for row in ([1, 0, 0], [0, 1, 0])]
NEW = regression([[-1, 1, 1]], [2])


@pytest.mark.parametrize(
    ("method", "old", "expected"),
    [
        (methods.agem(capacity=4), OLD[:1], (0, 2, 2)),
        (methods.agem(capacity=4), OLD[1:], (-2, 2, 2)),
        (methods.gem(capacity=4), OLD, (0, 2.5, 2)),
        (methods.mega(capacity=4, rule="add"), OLD[:1], (-2 + 0.5 / 2, 2, 2)),
    ],
)
def test_surgery_takes_the_gradient_of_the_stored_examples(method, old, expected):
    _, variables = jitted_step(method, after(method, *old), weights(0, 0, 0), NEW)
    chex.assert_trees_all_close(variables.params, weights(*expected), atol=3e-3)


def test_er_steps_on_the_mean_of_new_and_stored_examples():
    method, (old, start) = methods.er(capacity=4, batch_size=1), OLD[0]
    state = method.init(start, old)
    plan, variables = take_step(method, state, start, old)
    chex.assert_trees_all_close(variables.params, weights(1, 0, 0))
    plan, variables = take_step(method, state.replace(plan=plan), start, NEW)
    chex.assert_trees_all_close(variables.params, weights(-0.5, 1, 1))
    np.testing.assert_array_equal(plan.buffer.labels[:2], [1, 2])


def test_a_reservoir_keeps_every_example_equally_often():
    task = regression(np.zeros((12, 1)), np.arange(12))

    def kept(key):
        buffer = Buffer.empty(task, 3)
        for start in range(0, 12, 4):
            batch, own = task.take(start + np.arange(4)), jax.random.fold_in(key, start)
            buffer = offer(buffer, own, batch, owner=0, offered=start)
        return buffer.labels.astype(int)

    counts = np.bincount(jax.jit(jax.vmap(kept))(jax.random.split(KEY, 20_000)).ravel())
    np.testing.assert_allclose(counts / 20_000, np.full(12, 3 / 12), atol=0.012)


def test_tasks_share_a_buffer_of_one_shape_equally():
    tasks = [regression(np.ones((9, 1)), 10 * index + np.arange(9)) for index in range(3)]
    method = methods.agem(capacity=7)
    state = after(method, *((task, weights(0)) for task in tasks))
    buffer = state.plan.buffer
    assert buffer.owners.tolist() == [0, 0, 1, 1, 2, 2, -1]
    np.testing.assert_array_equal(buffer.labels[:6] // 10, buffer.owners[:6])
    drawn = buffer.draw(KEY, tasks[0], 6, among=buffer.is_filled)
    assert sorted(drawn.labels.tolist()) == sorted(set(buffer.labels[:6].tolist()))
    assert method.report(state).learn_bytes == 6 * 12


def test_replay_says_when_it_cannot_protect():
    method, (old, _), params = methods.agem(capacity=2), OLD[0], weights(3, 1, 1)
    state = after(method, (old, params))
    with pytest.raises(ValueError, match="share an apply_fn"):
        method.before_task(KEY, state, params, NEW.replace(apply_fn=lambda p, x: -linear(p, x)))
    with pytest.raises(ValueError, match="one shape"):
        method.before_task(KEY, state, params, NEW.replace(inputs=NEW.inputs[:, :2]))
    with pytest.raises(ValueError, match="capacity=2 leaves no example"):
        after(method, *[(old, params)] * 3)


def test_a_buffer_of_whole_numbers_does_not_round_a_later_task():
    whole = regression([[1]], [1]).replace(inputs=jnp.ones((1, 1), jnp.uint8))
    later = regression([[0.5]], [1])
    state = after(methods.agem(capacity=2), (whole, weights(0)), (later, weights(0)))
    assert state.plan.buffer.as_task(later).inputs.tolist() == [[1], [0.5]]


def test_a_mixed_batch_gives_each_example_its_own_head():
    stream = image_stream(PreActivationResNet)
    first, second = (make().train for make in stream.tasks)
    mixed = jax.tree.map(lambda *parts: np.concatenate(parts), first, second)
    apart = [jax.jit(task.apply_fn)(stream.params, task.inputs) for task in (first, second, mixed)]
    np.testing.assert_allclose(apart[2], np.concatenate(apart[:2]), atol=1e-5)


def test_hat_masks_weights_compensates_embeddings_and_counts_free_units():
    method, params = methods.hat(max_slope=4.0), init_params()
    task = make_task(0, resumable.BASIS, apply_fn=unrounded(mlp))
    rng = np.random.default_rng(0)
    old, own = rng.normal(size=(2, WIDTH)).astype(np.float32)
    state = method.before_task(KEY, method.init(params, task), params, task)
    state = method.after_task(KEY, state.replace(extra={"hidden": old}), params, task)
    state = method.before_task(KEY, state, params, task).replace(extra={"hidden": jnp.array(own)})
    free, slope, batch = 1 - jax.nn.sigmoid(4 * old), 1 / 4, task.take(np.arange(8))

    @unrounded
    def objective(params, embedding):
        gates = jax.nn.sigmoid(slope * embedding)
        logits = (jnp.tanh(batch.inputs @ params["hidden"]) * gates) @ params["head"]
        return batch.loss_fn(logits, batch.labels) + 0.75 * (gates @ free) / free.sum()

    gradients, raw = jax.device_get(jax.jit(jax.grad(objective, (0, 1)))(params, own))
    compensated = raw * 4 / slope * (np.cosh(slope * own) + 1) / (np.cosh(own) + 1)
    expected = {
        "hidden": params["hidden"] - free * gradients["hidden"],
        "head": params["head"] - free[:, None] * gradients["head"],
    }
    plan, variables = jitted_step(method, state, params, batch)
    chex.assert_trees_all_close(
        variables, Variables(expected, {"hidden": own - compensated}), atol=1e-6
    )
    plan, _ = jitted_step(method, state.replace(plan=plan.replace(seen=56)), params, batch)
    assert (plan.slope, plan.seen) == (4, 0)


def test_hat_keeps_an_old_tasks_outputs_on_alexnet_under_weight_decay():
    stream, method = image_stream(AlexNet, side=32), methods.hat()
    params, (old, new) = stream.params, (jax.device_put(make().train) for make in stream.tasks)
    state = method.before_task(KEY, method.init(params, old), params, old)
    state = method.after_task(
        KEY, state.replace(extra=jax.tree.map(jnp.sign, state.extra)), params, old
    )
    state = method.before_task(KEY, state, params, new)
    _, (trained, _) = jitted_step(method, state, params, new, optax.adamw(0.1, weight_decay=1.0))
    before, later = (
        jax.jit(old.apply_fn)(method.task_params(state, tree, 0), old.inputs)
        for tree in (params, trained)
    )
    np.testing.assert_allclose(later, before, atol=1e-5)
    for start, end in zip(*map(jax.tree.leaves, (params, trained)), strict=True):
        assert start.size < 64 or np.any(start != end)


@pytest.mark.parametrize(
    "apply_fn",
    [
        lambda p, x: mlp(p, x) + jnp.tanh(x @ p["hidden"])[:, :4],
        lambda p, x: jax.nn.standardize(x @ p["hidden"]) @ p["head"],
        lambda p, x: x @ p["head"],
    ],
    ids=["skip", "layer norm", "no hidden layer"],
)
@pytest.mark.parametrize("head_scale", [0, 1])
def test_hat_refuses_what_its_gates_would_not_protect(apply_fn, head_scale):
    params = init_params() | {"head": head_scale * init_params()["head"]}
    with pytest.raises(ValueError, match="plain chain"):
        methods.hat().init(params, make_task(0, resumable.BASIS, apply_fn=apply_fn))


def test_hat_refuses_a_new_way_into_an_old_layer():
    params = init_params() | {"other": init_params(1)["hidden"]}
    old = make_task(0, resumable.BASIS)
    new = old.replace(apply_fn=lambda p, x: mlp(p | {"hidden": p["other"]}, x))
    with pytest.raises(ValueError, match="cannot protect 'head'"):
        after(methods.hat(), (old, params), (new, params))


def test_separate_gives_each_task_what_it_would_get_alone():
    method, tasks = methods.separate(), resumable.stream(2)
    whole = training.Schedule(epochs=3, batch_size=64, learning_rate=0.5, weight_decay=0.1)
    outcome = training.learn_tasks(KEY, method, init_params(), tasks, schedule=whole)
    for index, task in enumerate(tasks):
        alone = training.learn_tasks(KEY, methods.finetune(), init_params(), [task], schedule=whole)
        served = method.task_params(outcome.state, outcome.params, index)
        chex.assert_trees_all_close(served, alone.params, atol=1e-5)
    assert method.report(outcome.state).predict_bytes == 4 * WIDTH * (WIDTH + 4)


def test_separate_takes_an_optimizer_with_a_mask_of_the_model():
    method, params = methods.separate(), {"layer": weights(1)}
    task = regression([[1]], [1]).replace(apply_fn=lambda p, x: linear(p["layer"], x))
    state = method.before_task(KEY, method.init(params, task), params, task)
    decay = optax.add_decayed_weights(-0.5, mask={"layer": {"w": True}})
    assert take_step(method, state, params, task, decay)[1].extra["layer/w"] == 0.5


def test_multitask_descends_the_mean_loss_of_all_tasks():
    tasks, params = resumable.stream(2), init_params()
    whole = training.Schedule(epochs=1, batch_size=128, learning_rate=1.0)
    outcome = training.learn_tasks(KEY, methods.multitask(), params, tasks, schedule=whole)
    gradient = jax.grad(lambda params: sum(make().train.loss(params) for make in tasks) / 2)(params)
    chex.assert_trees_all_close(outcome.params, optax.tree.sub(params, gradient), atol=1e-6)
    assert (np.shape(outcome.accuracy), outcome.steps) == ((1, 2), 1)
    other = tasks[1]().train.replace(apply_fn=lambda p, x: -mlp(p, x))
    with pytest.raises(ValueError, match="one apply_fn"):
        training.learn_tasks(
            KEY, methods.multitask(), params, [tasks[0], lambda: (other,) * 3], schedule=whole
        )
