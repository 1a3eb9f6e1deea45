"""Regime 3 on real digits. docs/results.md quotes these runs."""

from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from jaxcl import methods, metrics
from jaxcl._data.published.loading import load_dataset
from jaxcl._networks.architectures import MLP
from jaxcl._scenarios.scenario import Keys
from jaxcl.benchmarks.protocols import BENCHMARKS
from jaxcl.training import Schedule, TaskData, learn_tasks
from tests.common import KEY


def test_more_of_the_same_digits_improves_the_first_task_most_through_regime_3():
    network = MLP(hidden=(32,))
    digits = load_dataset("demo_digits", Path())
    stream = BENCHMARKS["demo"].stream(Keys(0, KEY, KEY), [digits], tasks=1, evaluate_on="test")
    train, test = stream.tasks[0]().train, stream.scenario.task(0, digits.test)
    train, test = (task.replace(apply_fn=network.apply) for task in (train, test))
    parts = train.take(jnp.arange(600)), train.take(jnp.arange(600, 3600))
    params = jax.jit(network.init)(KEY, train.inputs[:1])

    def backward_transfer(correlation_threshold, whiten=False):
        method = methods.lmsp(
            anchors=25,
            rank=25,
            correlation_threshold=correlation_threshold,
            penalty_weight=0.01,
            whiten=whiten,
        )
        tasks = [lambda part=part: TaskData(part, test) for part in parts]
        schedule = Schedule(epochs=2, batch_size=10, learning_rate=0.01)
        outcome = learn_tasks(KEY, method, params, tasks, schedule=schedule)
        return metrics.backward_transfer(outcome.accuracy)

    # Without regime 3 the first task gains a little too, through the directions left free.
    assert backward_transfer(0.0) == pytest.approx(15.3, abs=2)
    assert backward_transfer(1.0) == pytest.approx(3.1, abs=2)
    # A whitened Q learns faster, and so leaves the shared weights less to learn.
    assert backward_transfer(0.0, whiten=True) == pytest.approx(9.7, abs=2)
