"""BECAME's merging stage: its ratio, what it gains and costs, and every method that takes it."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcl import methods, training
from jaxcl.errors import InputError
from jaxcl.methods import Task
from jaxcl.methods.merging import merge_ratio
from tests import resumable
from tests.common import KEY, WIDTH, init_params, make_task, normal, unrounded
from tests.made_up import image_stream
from tests.methods.test_contract import TinyConvNet

OPTIONS = {
    **{name: {"energy": 1.0} for name in ("gpm", "sgp", "trgp", "cuber", "adam_nscl", "lrfr")},
    "lmsp": {"anchors": 3, "rank": WIDTH},
    "adns": {"first_factor": 3.0, "last_factor": 2.0, "head_epochs": 1},
}
SGD = training.Schedule(epochs=8, batch_size=16, learning_rate=0.2)


def learn(method, params, tasks, schedule=SGD):
    makers = [lambda task=task: training.TaskData(task, task, task) for task in tasks]
    metric = None if tasks[0].labels.ndim == 1 else squared_error
    return training.learn_tasks(KEY, method, params, makers, schedule=schedule, metric=metric)


def squared_error(outputs, labels):
    return ((outputs - labels) ** 2).mean()


@unrounded
def linear(params, inputs):
    return inputs @ params["weights"]


def test_the_ratio_minimises_the_two_quadratics_along_the_change():
    start, end, new, old = (normal(np.random.default_rng(seed), 30) for seed in range(4))
    new, old, ratios = new**2, old**2, np.linspace(0, 1, 1001)
    points = start + ratios[:, None] * (end - start)
    losses = np.sum(new * (points - end) ** 2 + old * (points - start) ** 2, axis=1)
    assert merge_ratio(start, end, new, old) == pytest.approx(ratios[losses.argmin()], abs=1e-3)


def test_a_parameter_that_no_old_task_reads_does_not_raise_the_ratio():
    start, end = np.zeros(2, np.float32), np.float32([1, 100])
    assert merge_ratio(start, end, np.float32([1, 1]), np.float32([3, 0])) == pytest.approx(0.25)
    assert merge_ratio(start, end, np.float32([1, 1]), np.float32([0, 0])) == 1


def test_conflicting_regressions_end_near_their_joint_optimum():
    # The inputs fill the layer, so projection alone keeps the first task's weights.
    rng = np.random.default_rng(0)
    truths, tasks = normal(rng, 2, 8, 4), []
    for truth in truths:
        inputs = normal(rng, 1024, 8)
        tasks.append(Task(linear, squared_error, inputs, inputs @ truth + normal(rng, 1024, 4)))
    schedule = training.Schedule(epochs=6, batch_size=64, learning_rate=0.2)
    start, method = {"weights": jnp.zeros((8, 4))}, methods.gpm(energy=1.0, merge=True)
    alone = learn(methods.gpm(energy=1.0), start, tasks, schedule)
    merged = learn(method, start, tasks, schedule)
    np.testing.assert_allclose(alone.params["weights"], truths[0], atol=0.15)
    np.testing.assert_allclose(merged.params["weights"], truths.mean(axis=0), atol=0.3)
    ratios = method.report(merged.state).diagnostics["merge_ratios"]
    np.testing.assert_allclose(ratios, [1, 1 / 2], atol=0.1)
    assert merged.steps == 2 * alone.steps


@pytest.mark.filterwarnings("ignore::jaxcl.errors.NoRoomWarning")
@pytest.mark.parametrize("name", OPTIONS)
def test_every_method_keeps_a_part_of_the_stage_without_its_constraint(name):
    method, seen = methods.METHODS[name](**OPTIONS[name], merge=True), []

    def after_stages(key, state, params, task):
        merged = method.after_stages(key, state, params, task)
        seen.append((state.memory.start.params, params, merged[1]))
        return merged

    tasks = [make_task(seed, resumable.BASIS[:, :6]) for seed in range(2)]
    outcome = learn(method._replace(after_stages=after_stages), init_params(), tasks)
    first, ratio = method.report(outcome.state).diagnostics["merge_ratios"]
    (start, end, kept), inputs = jax.device_get(seen[1]), np.asarray(tasks[0].inputs)
    assert first == 1
    if name in ("gpm", "trgp", "adam_nscl"):  # These protect all of the first task's inputs.
        np.testing.assert_allclose(inputs @ (start["hidden"] - seen[0][2]["hidden"]), 0, atol=1e-3)
    assert 0 < ratio < 1
    assert np.abs(inputs @ (end["hidden"] - start["hidden"])).max() > 0.01
    expected = jax.tree.map(lambda a, b: a + ratio * (b - a), start, end)
    chex.assert_trees_all_close(kept, expected, outcome.params, atol=1e-6)


def test_the_decay_of_an_old_head_is_taken_back_and_does_not_lower_the_ratio():
    def apply_fn(head, params, inputs):
        return jnp.tanh(inputs @ params["hidden"]) @ params[head]

    old, new = (
        make_task(seed, resumable.BASIS[:, :6], apply_fn=functools.partial(apply_fn, head))
        for seed, head in enumerate(("old", "new"))
    )
    method, start = methods.gpm(energy=0.9, merge=True), init_params()
    params = {"hidden": start["hidden"], "old": start["head"], "new": start["head"]}
    outcome = learn(method, params, [old])
    params, state = outcome.params, method.later_stages[0](KEY, outcome.state, outcome.params, new)

    def merged(decay):
        end = {**params, "hidden": params["hidden"] + 0.01, "old": decay * params["old"]}
        return method.after_stages(KEY, state, end, new)

    chex.assert_trees_all_equal(merged(0.0), merged(1.0))
    np.testing.assert_array_equal(merged(0.0)[1]["old"], params["old"])


@pytest.mark.parametrize("name", ["gpm", "adam_nscl"])
def test_frozen_running_statistics_are_not_trained_like_weights(name):
    options = {"norm_layers": "frozen"} if name == "adam_nscl" else {}
    method, stream = (
        methods.METHODS[name](merge=True, **options),
        image_stream(TinyConvNet, width=4),
    )
    schedule = training.Schedule(epochs=1, batch_size=8, learning_rate=0.1)
    first, both = (
        training.learn_tasks(KEY, method, stream.params, stream.tasks[:count], schedule=schedule)
        for count in (1, 2)
    )
    chex.assert_trees_all_equal(first.params["batch_stats"], both.params["batch_stats"])
    assert np.any(first.params["params"]["norm"]["scale"] != both.params["params"]["norm"]["scale"])


@pytest.mark.parametrize("stages", [1, 2])
def test_a_loop_that_skips_the_merge_is_refused(stages):
    method, params = methods.gpm(merge=True), init_params()
    task = make_task(0, resumable.BASIS[:, :6])
    state = method.init(params, task)
    for prepare in (method.before_task, *method.later_stages)[:stages]:
        state = prepare(KEY, state, params, task)
    with pytest.raises(InputError, match="after_stages"):
        method.after_task(KEY, state, params, task)


def test_a_table_of_heads_may_grow_and_a_head_may_be_added():
    def apply_fn(index, params, inputs):
        return jnp.tanh(inputs @ params["hidden"]) @ params["heads"][index]

    method, start = methods.gpm(energy=0.9, merge=True), init_params()
    tasks = [
        make_task(i, resumable.BASIS[:, :6], apply_fn=functools.partial(apply_fn, i))
        for i in (0, 1)
    ]
    params = {"hidden": start["hidden"], "heads": start["head"][None]}
    state = learn(method, params, tasks[:1]).state
    grown = {**params, "heads": jnp.stack([start["head"]] * 2), "added": start["head"]}
    (lift,) = method.later_stages
    state, _ = method.after_stages(KEY, lift(KEY, state, grown, tasks[1]), grown, tasks[1])
    old, new = state.memory.information["heads"]
    assert old.all()
    assert not new.any()
