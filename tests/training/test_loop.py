import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcl
from jaxcl import methods
from jaxcl._networks.layers import cross_entropy
from jaxcl.methods import Method, MethodState, StepRule, Task
from jaxcl.subspaces.basis import bucket
from jaxcl.training import Schedule, TaskData, epochs, learn_tasks, stages
from jaxcl.training.progress import EpochEnd
from tests.common import KEY, WIDTH, init_params, make_task, mlp, normal, orthonormal, unrounded

BASIS = orthonormal(np.random.default_rng(0), WIDTH, WIDTH)
TASKS = [make_task(i, BASIS[:, 2 * i : 2 * i + 4], teacher_seed=7) for i in range(3)]
SCHEDULE = Schedule(epochs=2, batch_size=4, learning_rate=0.05)


def run(method, tasks=TASKS, params=None, schedule=SCHEDULE, **options):
    stream = [lambda task=task: TaskData(task, task) for task in tasks]
    return learn_tasks(KEY, method, params or init_params(), stream, schedule=schedule, **options)


@pytest.mark.parametrize(
    "method",
    [
        methods.cuber(energy=0.9, projection_threshold=0.1, penalty_weight=0.01),
        methods.lmsp(anchors=3, rank=4, top_k=2, correlation_threshold=0.05, penalty_weight=0.01),
    ],
    ids=["cuber", "lmsp"],
)
def test_whole_runs_agree_with_and_without_the_fast_path(method):
    fast, plain = run(method, TASKS[:2]), run(method, TASKS[:2], fast=False)
    assert sum(counts[2] for counts in method.report(fast.state).diagnostics["regimes"].values())
    assert fast.accuracy == plain.accuracy
    for index in range(2):
        ours, expected = (method.task_params(o.state, o.params, index) for o in (fast, plain))
        for path in ours:
            np.testing.assert_allclose(ours[path], expected[path], atol=1e-4)


def test_a_run_is_repeatable_and_accounts_for_its_time():
    events = []
    first = run(methods.gpm(), on_progress=events.append)
    seen = [event.task for event in events if isinstance(event, EpochEnd)]
    second = run(methods.gpm())
    np.testing.assert_array_equal(first.params["hidden"], second.params["hidden"])
    assert [len(row) for row in first.accuracy] == [1, 2, 3]
    assert (seen, first.steps) == ([0, 0, 1, 1, 2, 2], 3 * 2 * 16)
    phases = [value for phase, value in first.seconds.items() if phase != "total"]
    assert min(phases) > 0
    assert 0.5 * first.seconds["total"] < sum(phases) <= first.seconds["total"]


def test_accuracy_counts_every_example_once():
    task = TASKS[0].take(jnp.arange(23))
    schedule = Schedule(epochs=1, batch_size=8, learning_rate=0.1, evaluation_batch_size=5)
    tasks = [lambda: TaskData(task, task)]
    outcome = learn_tasks(KEY, methods.finetune(), init_params(), tasks, schedule=schedule)
    correct = np.argmax(mlp(outcome.params, task.inputs), axis=1) == task.labels
    assert outcome.accuracy == [[pytest.approx(100 * np.mean(correct))]]


@pytest.mark.parametrize(("fast", "is_short"), [(True, False), (False, False), (True, True)])
def test_a_step_compiles_at_most_once_per_rank_bucket(fast, is_short, monkeypatch):
    if not is_short:
        monkeypatch.setattr(stages, "_SHORT_STAGE", 0)
    rng, width, traces = np.random.default_rng(0), 64, []
    basis = orthonormal(rng, width, width)

    def apply_fn(params, inputs):
        return inputs @ params["w"]

    def loss_fn(outputs, labels):
        traces.append(len(labels))
        return cross_entropy(outputs, labels)

    labels = jnp.arange(64) % 4
    tasks = [
        Task(apply_fn, loss_fn, normal(rng, 64, 6) @ basis[:, 6 * i : 6 * i + 6].T, labels)
        for i in range(9)
    ]
    outcome = run(methods.gpm(energy=1.0), tasks, {"w": jnp.zeros((width, 4))}, fast=fast)
    assert outcome.state.memory.ranks == {"w": 54}
    buckets = {bucket(width - rank if fast else rank, width) for rank in range(6, 54, 6)}
    assert len(buckets) == 2
    # The first task has no plan, and short stages all have one shape.
    assert traces.count(SCHEDULE.batch_size) == 1 + (1 if is_short else len(buckets))


def test_a_new_method_can_use_stages_extra_leaves_and_state_in_every_step():
    """The plan counts how often each example was seen; the extra leaf learns from a penalty."""
    numbered = TASKS[0].replace(inputs=TASKS[0].inputs.at[:, 0].set(jnp.arange(64)))
    seen_in_stage_one = []

    def second_stage(key, state, params, task):
        seen_in_stage_one.append(state.plan)
        return state

    method = Method(
        before_task=lambda key, state, params, task: MethodState(
            plan=jnp.zeros(64), extra=jnp.zeros(())
        ),
        later_stages=(second_stage,),
        step=StepRule(
            penalty=lambda plan, variables, step: 10 * (variables.extra - 3) ** 2,
            optimizer=lambda sgd: optax.chain(
                optax.selective_transform(sgd, freeze_mask=methods.Variables(True, False))
            ),
            before_step=lambda plan, variables, step: (
                plan.at[step.batch.inputs[:, 0].astype(int)].add(1),
                step,
            ),
        ),
    )
    outcome = run(
        method, [numbered], schedule=Schedule(epochs=2, batch_size=10, learning_rate=0.05)
    )
    np.testing.assert_array_equal(seen_in_stage_one[0], 2)
    np.testing.assert_array_equal(outcome.state.plan, 4)
    np.testing.assert_array_equal(outcome.params["head"], init_params()["head"])
    assert outcome.state.extra == pytest.approx(3)
    assert outcome.steps == 4 * 7


def test_a_loss_that_is_not_finite_stops_the_run():
    broken = jax.tree.map(lambda leaf: leaf * jnp.nan, init_params())
    with pytest.raises(FloatingPointError, match="at step 1 in epoch 1 of task 1"):
        run(methods.finetune(), params=broken)


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (TASKS[0].labels[:, None], "integer labels"),
        (TASKS[0].labels[:9], "differ in length"),
        (TASKS[0].labels.at[5].set(4), "Task 1 has the label 4, but its classes are 0 to 3"),
        (TASKS[0].labels.at[5].set(-1), "Task 1 has the label -1"),
    ],
)
def test_labels_that_do_not_suit_the_task_are_refused(labels, cause):
    with pytest.raises(ValueError, match=cause):
        run(methods.finetune(), [TASKS[0].replace(labels=labels)])


@pytest.mark.parametrize("name", ["lmsp", "adam_nscl"])
def test_data_too_large_for_the_device_is_streamed_with_the_same_result(name, monkeypatch):
    options = {
        "lmsp": {"anchors": 3, "rank": 4, "samples": 16},
        "adam_nscl": {"moment_batch_size": 16},
    }
    # A model that rounds would magnify the round-off by which the two runs differ.
    method, model = methods.METHODS[name](**options[name]), unrounded(mlp)
    tasks = [task.replace(apply_fn=model) for task in jax.device_get(TASKS[:2])]
    schedule = dataclasses.replace(SCHEDULE, evaluation_batch_size=16)
    expected, taken, take = run(method, tasks, schedule=schedule), [], Task.take

    def counting_take(task, indices):
        if task.size == 64 and not isinstance(task.labels, jax.core.Tracer):
            assert task.is_on_host
            taken.append(len(indices))
        return take(task, indices)

    monkeypatch.setattr(Task, "take", counting_take)
    monkeypatch.setattr(epochs, "_STREAMED_BYTES", tasks[0].nbytes // 4)
    streamed = run(method, tasks, schedule=schedule, max_device_bytes=tasks[0].nbytes // 2)
    assert max(taken) == 16
    assert (streamed.accuracy, streamed.steps) == (expected.accuracy, expected.steps)
    chex.assert_trees_all_close(streamed.params, expected.params, atol=1e-5)


@pytest.mark.parametrize("name", ["gpm", "lmsp", "adam_nscl", "lrfr"])
def test_a_layer_too_wide_for_its_covariance_is_refused_before_allocating(name):
    params = {"hidden": jnp.zeros((10**6, 2)), "head": jnp.zeros((2, 4))}
    task = Task(mlp, cross_entropy, jnp.zeros((1, 10**6)), jnp.zeros(1, int))
    cause = "layer 'hidden', which has 1,000,000 inputs, would take 16,000.0 GB"
    with pytest.raises(ValueError, match=cause):
        methods.METHODS[name]().init(params, task)
    with pytest.raises(ValueError, match=cause):
        jaxcl.collect_moments(mlp, params, [task.inputs])
