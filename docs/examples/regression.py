"""Two regression tasks, with a metric of your own, progress events and a report."""

import jax
import numpy as np

from jaxcl import cli, methods, runs, training

rng = np.random.default_rng(0)


def apply_fn(params: dict, inputs: jax.Array) -> jax.Array:
    """A linear model with one output."""
    return (inputs @ params["kernel"])[:, 0]


def squared_error(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    """Both the loss and the metric."""
    return ((outputs - targets) ** 2).mean()


def examples(features: np.ndarray) -> methods.Task:
    """A task whose targets are the sum of the features in this mask."""
    inputs = rng.normal(size=(200, 8)).astype("float32") * features
    return methods.Task(apply_fn, squared_error, inputs, inputs.sum(axis=1))


halves = [np.arange(8) < 4, np.arange(8) >= 4]
tasks = [lambda half=half: training.TaskData(examples(half), examples(half)) for half in halves]
method, schedule = methods.gpm(), training.Schedule(epochs=5, batch_size=10, learning_rate=0.05)
params, events = {"kernel": np.zeros((8, 1), "float32")}, []
outcome = training.learn_tasks(
    jax.random.key(0),
    method,
    params,
    tasks,
    schedule=schedule,
    metric=squared_error,
    on_progress=events.append,
)
assert max(outcome.accuracy[-1]) < 1e-3
assert isinstance(events[-1], training.TaskEnd)

runs.save_results(
    "runs/sums", outcome, method=method, schedule=schedule, name="gpm", benchmark="sums", seed=0
)
assert cli.main(["report", "runs", "--format=latex"]) == 0
