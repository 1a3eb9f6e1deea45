"""Metrics, progress events, the task id, and the checks of every part of a task."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxcl import methods
from jaxcl.methods import Task
from jaxcl.training import EpochEnd, Schedule, TaskData, TaskEnd, learn_tasks, open_checkpoints
from jaxcl.training.checkpoints import folder
from tests.common import KEY, WIDTH, init_params, make_task, mlp, normal

TASK = jax.device_get(make_task(0, np.eye(WIDTH, dtype=np.float32)))
SCHEDULE = Schedule(epochs=2, batch_size=4, learning_rate=0.05)
INPUTS = normal(np.random.default_rng(0), 64, 3)


def run(*parts, method=methods.finetune, params=None, schedule=SCHEDULE, **options):
    tasks = [lambda p=p: p if isinstance(p, TaskData) else TaskData(p, p) for p in parts]
    return learn_tasks(KEY, method(), params or init_params(), tasks, schedule=schedule, **options)


def linear(params, inputs):
    return inputs @ params["w"]


def squared_error(outputs, labels):
    return ((outputs[:, 0] - labels) ** 2).mean()


def test_regression_is_scored_by_a_metric_of_all_examples_at_once():
    def rmse(outputs, labels):
        return np.sqrt(squared_error(outputs, labels))

    task = Task(linear, squared_error, INPUTS, INPUTS[:, 0] + np.sin(3 * INPUTS[:, 1]))
    schedule = dataclasses.replace(SCHEDULE, evaluation_batch_size=24, patience=1)
    params = {"w": jnp.zeros((3, 1))}
    outcome = run(TaskData(task, task, task), params=params, schedule=schedule, metric=rmse)
    expected = rmse(INPUTS @ outcome.params["w"], task.labels)
    assert (outcome.accuracy, outcome.metric) == ([[pytest.approx(expected, 1e-5)]], "rmse")
    assert expected < 0.8 * task.labels.std()
    with pytest.raises(ValueError, match="give learn_tasks a metric="):
        run(task, params=params)
    with pytest.raises(ValueError, match=r"gave the shape \(64, 64\)"):
        run(task, params=params, metric=lambda outputs, labels: outputs - labels)
    with pytest.raises(FloatingPointError, match="metric is nan on task 1"):
        run(task, params=params, metric=lambda outputs, labels: np.nan)


def test_a_single_logit_is_scored_by_a_metric_for_each_example():
    def loss(outputs, labels):
        return optax.sigmoid_binary_cross_entropy(outputs[:, 0], labels).mean()

    task = Task(linear, loss, INPUTS, (INPUTS[:, 2] > 0).astype(np.int32))
    outcome = run(task, params={"w": jnp.zeros((3, 1))}, metric=lambda z, y: (z[:, 0] > 0) == y)
    assert 0.9 < outcome.accuracy[0][0] <= 1


def test_progress_is_reported_after_every_epoch_and_task():
    events, schedule = [], dataclasses.replace(SCHEDULE, patience=5, milestones=(1,))
    outcome = run(*[TaskData(TASK, TASK, TASK)] * 2, schedule=schedule, on_progress=events.append)
    assert list(map(type, events)) == [EpochEnd, EpochEnd, TaskEnd] * 2
    assert [event[:5] for event in events[3:5]] == [(1, 0, 0, 48, 0.05), (1, 0, 1, 64, 0.025)]
    assert events[4].validation_loss == pytest.approx(float(TASK.loss(outcome.params)), 1e-5)
    assert [event.accuracy for event in events[2::3]] == outcome.accuracy


def test_the_outcome_says_whether_the_task_id_was_used():
    other_head = TASK.replace(apply_fn=lambda params, inputs: -mlp(params, inputs))
    assert not run(TASK, TASK).needs_task_id
    assert run(TASK, TASK, method=methods.separate).needs_task_id
    assert run(TASK, other_head).needs_task_id
    with pytest.raises(ValueError, match="This method must be told the task"):
        run(TASK, method=methods.separate, allow_task_id=False, on_progress=pytest.fail)
    with pytest.raises(ValueError, match="This model must be told the task"):
        run(TASK, other_head, allow_task_id=False)


@pytest.mark.parametrize("method", [methods.finetune, methods.multitask])
@pytest.mark.parametrize("part", ["training", "evaluation", "validation"])
def test_every_part_of_every_task_is_checked(part, method):
    inputs, labels = TASK.inputs.copy(), TASK.labels.copy()
    inputs[7, 2], labels[3] = np.nan, 9
    for bad, cause in [
        (TASK.replace(inputs=inputs), rf"(?=.*NaN or an infinity).* {part} example \d*[17]"),
        (TASK.replace(labels=labels), f"Task 2 has the label 9, .* among the {part} examples"),
        (TASK.take(np.arange(0)), f"Task 2 has no {part} examples"),
    ]:
        parts = [bad if name == part else TASK for name in ("training", "evaluation", "validation")]
        with pytest.raises((ValueError, FloatingPointError), match=cause):
            run(TaskData(TASK, TASK, TASK), TaskData(*parts), method=method)


def test_a_model_that_expects_missing_values_may_have_them():
    inputs = np.where(np.eye(64, WIDTH), np.nan, TASK.inputs)
    task = TASK.replace(inputs=inputs, apply_fn=lambda params, x: mlp(params, jnp.nan_to_num(x)))
    assert run(task).accuracy[0][0] > 50


def test_a_label_that_is_beyond_its_task_but_within_the_head_is_refused():
    wide = TASK.replace(apply_fn=lambda params, x: mlp(params, x).at[:, 3].set(-1e30))
    narrow = wide.replace(labels=TASK.labels % 3)
    for data in (TaskData(wide, narrow), TaskData(narrow, wide)):
        with pytest.raises(ValueError, match="Task 1 has the label 3, whose logit the model masks"):
            run(data)
    with pytest.raises(ValueError, match="Task 1 has the label 3, whose logit the model masks"):
        run(TaskData(narrow, wide), metric=lambda logits, labels: logits.argmax(1) == labels)


def test_a_model_that_reads_the_task_from_its_batch_counts_as_having_the_id():
    def centred(params, inputs):
        return mlp(params, inputs - inputs.mean(axis=0))

    task = TASK.replace(apply_fn=centred)
    with pytest.raises(ValueError, match="depend on the other examples in a batch"):
        run(task, task, allow_task_id=False, on_progress=pytest.fail)
    with pytest.raises(ValueError, match="depend on the other examples in a batch"):
        run(
            task,
            task,
            allow_task_id=False,
            params=init_params() | {"head": 0 * init_params()["head"]},
        )
    assert not run(TASK, TASK, allow_task_id=False).needs_task_id
    centred.needs_task_id = False
    assert run(task, task, allow_task_id=True).needs_task_id


@pytest.mark.parametrize("method", [methods.ewc, methods.mas])
def test_importances_have_the_precision_of_float64_parameters(method):
    with jax.enable_x64(True):
        outcome = run(TASK, TASK, method=method, params=jax.tree.map(np.float64, init_params()))
    assert outcome.state.plan.importance["head"].dtype == np.float64
    assert np.asarray(outcome.state.plan.importance["head"]).min() > 0


def test_a_checkpoint_that_a_signal_overtook_is_not_called_damaged(tmp_path, monkeypatch):
    write, written = folder.write_progress, []

    def interrupted(*arguments):
        written.append(write(*arguments))
        if len(written) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(folder, "write_progress", interrupted)
    opening = open_checkpoints(tmp_path, methods.finetune(), init_params(), settings={}, interval=0)
    with pytest.raises(KeyboardInterrupt), opening as checkpoints:
        run(TASK, checkpoints=checkpoints)
    assert sorted(tmp_path.glob("[!.]*")) == written[1:]
