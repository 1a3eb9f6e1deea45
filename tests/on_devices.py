"""Work that is compared between one device and several, in a process that has four.

`python -m tests.on_devices FILE` raises if a check fails, and stores `whole_methods()` in FILE.
"""

import pickle
import sys
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec

import jaxcl
from jaxcl import methods, training
from jaxcl.cli.jax_setup import on_all_devices
from jaxcl.subspaces import LocalFit, fit_local_models, reconstruct
from jaxcl.training import problem
from jaxcl.training.optimizers import Rates
from tests import resumable
from tests.batch_norm import RunningStatistics
from tests.common import KEY, WIDTH, init_params, make_task, mlp, normal, projector
from tests.made_up import image_stream

RNG = np.random.default_rng(0)


def on_one_and_on_all(work):
    alone = jax.device_get(work())
    with on_all_devices(None):
        return alone, jax.device_get(work())


def anchors():
    """Seven anchors do not divide among four devices."""
    matrix, fit = normal(RNG, 24, 6) @ normal(RNG, 6, 40), LocalFit(anchors=7, rank=3)
    alone, shared = on_one_and_on_all(lambda: reconstruct(fit_local_models(KEY, matrix, fit=fit)))
    np.testing.assert_allclose(shared, alone, atol=1e-3)
    with on_all_devices(None):
        compiled = fit_local_models.lower(KEY, matrix, fit=fit).compile().as_text()
    # A device's sweeps hold the factors of two anchors, and never those of all.
    loops = [line for line in compiled.splitlines() if " while(" in line]
    assert any("f32[2,24,3]" in line for line in loops)
    assert not any("f32[7,24,3]" in line or "f32[8,24,3]" in line for line in loops)


def shared_null_spaces():
    """AdNS's hooks keep a weight split along its inputs, and shard its basis alike."""
    method, start = methods.adns(head_epochs=1), {"head": init_params()["head"]}
    inputs = normal(RNG, 2, 32, WIDTH) * 2.0 ** -np.arange(WIDTH, dtype=np.float32)

    def loss_fn(logits, labels):
        return optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, 4)).mean()

    def learn(apply_fn, params):
        tasks = [methods.Task(apply_fn, loss_fn, rows, np.arange(32) % 4) for rows in inputs]
        state = method.after_task(KEY, method.init(params, tasks[0]), params, tasks[0])
        state = method.before_task(KEY, state, params, tasks[1])
        params = method.start_params(state, params)
        state = method.after_task(KEY, state, params, tasks[1])
        return params["head"], state.plan.protected.layers["head"]

    alone, space = learn(lambda params, rows: rows @ params["head"], start)
    with jax.set_mesh(mesh := jax.make_mesh((4,), ("data",))):
        head, shared = learn(
            lambda params, rows: jnp.dot(rows, params["head"], out_sharding=PartitionSpec()),
            jax.device_put(start, NamedSharding(mesh, PartitionSpec("data", None))),
        )
        assert head.sharding.spec[0] == jax.tree.leaves(shared)[0].sharding.spec[0] == "data"
    np.testing.assert_allclose(head, alone, atol=1e-5)
    assert int(shared.rank) == int(space.rank) > 0


def moments():
    inputs = normal(RNG, 30, WIDTH)
    collected = on_one_and_on_all(lambda: jaxcl.collect_moments(mlp, init_params(), [inputs]))
    chex.assert_trees_all_close(*collected, atol=1e-4)


def batches():
    task, rule = make_task(0, resumable.BASIS), methods.StepRule()
    start = problem.Problem.start(rule, task, None, methods.Variables(init_params(), None))
    arguments = (start.constants, Rates(0.1, 0.1, 0.1), start.carry, KEY, jnp.arange(12))
    with on_all_devices(None):
        compiled = jax.jit(problem.take_step).lower(*arguments).compile().as_text()
    assert "all-reduce" in compiled
    assert f"f32[3,{WIDTH}]" in compiled


def sharded_parameters():
    params, task = init_params(), make_task(0, resumable.BASIS[:, :5])
    gradients = jax.tree.map(lambda leaf: normal(RNG, *leaf.shape), params)

    def train(params):
        collected = jaxcl.collect_moments(mlp, params, [task.inputs])
        spaces = jaxcl.principal_subspaces(collected, energy=0.9, previous=None)
        null = jaxcl.null_spaces(collected, energy=0.9, previous=None)
        results = [projector(spaces.layers["hidden"].basis)]
        for optimizer in (
            optax.chain(jaxcl.project_gradients(spaces), optax.sgd(0.1, momentum=0.9)),
            jaxcl.constrain(jaxcl.project_to_null_space(null), optax.adamw(0.1)),
        ):
            updates, _ = jax.jit(optimizer.update)(gradients, optimizer.init(params), params)
            results.append(jax.jit(optax.apply_updates)(params, updates))
        return results

    expected = jax.device_get(train(params))
    mesh = jax.make_mesh((4,), ("model",), axis_types=(jax.sharding.AxisType.Auto,))
    for spec in (PartitionSpec("model"), PartitionSpec(None, "model")):
        sharding = NamedSharding(mesh, spec)
        trained = train(jax.device_put(params, sharding))
        chex.assert_trees_all_close(jax.device_get(trained), expected, atol=1e-4)
        assert trained[1]["hidden"].sharding.is_equivalent_to(sharding, 2)


def whole_methods():
    """What three methods serve for each of two tasks."""

    def learn(name):
        method, outcome = resumable.RUNS[name][0], resumable.run(name, count=2)
        return [method.task_params(outcome.state, outcome.params, task) for task in range(2)]

    return jax.device_get({name: learn(name) for name in ("lmsp", "cuber", "lrfr")})


def batch_norm():
    """Statistics are those of the whole batch, though six examples do not divide by four."""
    stream = image_stream(RunningStatistics, augment=True)
    schedule = training.Schedule(epochs=1, batch_size=6, learning_rate=0.01)

    def learn():
        method, tasks = methods.finetune(), stream.tasks[:1]
        return training.learn_tasks(KEY, method, stream.params, tasks, schedule=schedule).params

    alone, shared = on_one_and_on_all(learn)
    chex.assert_trees_all_close(alone, shared, atol=2e-4)
    assert np.abs(shared["batch_stats"]["last_norm"]["mean"]).min() > 0


if __name__ == "__main__":
    assert jax.device_count() == 4
    for check in (anchors, moments, batches, sharded_parameters, shared_null_spaces, batch_norm):
        check()
    with on_all_devices(None):
        Path(sys.argv[1]).write_bytes(pickle.dumps(whole_methods()))
