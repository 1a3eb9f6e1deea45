"""Learns three tasks with a head each, and resumes from an Orbax checkpoint alone."""

import functools
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp

import jaxcl

MAX_RANK = 12
DATA = jax.random.normal(jax.random.key(0), (3, 3, 16))


def apply_fn(params: Any, inputs: jax.Array, *, task: int) -> jax.Array:
    """Runs the shared layer and one task's head."""
    return jnp.tanh(inputs @ params["body"]) @ params["heads"][task]


MODELS = [functools.partial(apply_fn, task=task) for task in range(3)]


def learn(folder: Path | str, *, until: int) -> Any:
    """Learns the tasks before `until` that the checkpoints in `folder` have not finished."""
    keys = jax.random.split(jax.random.key(1), 4)
    body, *heads = (jax.random.normal(key, (16, 16)) / 4 for key in keys)
    params = {"body": body, "heads": heads}
    with ocp.CheckpointManager(Path(folder).resolve()) as manager:
        done = manager.latest_step() or 0
        # The state to restore into must know every layer that the finished tasks have used.
        empty = [
            jaxcl.empty_subspaces(MODELS[task], params, DATA[task], max_rank=MAX_RANK)
            for task in range(done or 1)
        ]
        projection = jaxcl.project_gradients(jaxcl.merge(*empty, max_rank=MAX_RANK))
        optimizer = jaxcl.constrain(projection, optax.adamw(1e-2))
        state = optimizer.init(params)
        if done:
            params, state = manager.restore(done, args=ocp.args.StandardRestore((params, state)))
            state.projection_state.check_complete()

        @functools.partial(jax.jit, static_argnames="task")
        def step(params: Any, state: Any, task: int) -> tuple[Any, Any]:
            gradients = jax.grad(lambda p: jnp.mean(MODELS[task](p, DATA[task]) ** 2))(params)
            updates, state = optimizer.update(gradients, state, params)
            return optax.apply_updates(params, updates), state

        for task in range(done, until):
            for _ in range(20):
                params, state = step(params, state, task)
            moments = jaxcl.collect_moments(MODELS[task], params, [DATA[task]])
            previous = state.projection_state.subspaces
            spaces = jaxcl.principal_subspaces(
                moments, energy=1.0, previous=previous, max_rank=MAX_RANK
            )
            state = jaxcl.replace_subspaces(state, spaces)
            manager.save(task + 1, args=ocp.args.StandardSave((params, state)))
    return params


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        before = learn(folder, until=2)
        after = learn(folder, until=3)  # This call could as well run in a new process.
    for task in range(2):
        jaxcl.testing.assert_outputs_unchanged(MODELS[task], before, after, DATA[task])
    print("The first two tasks' outputs have not moved.")
