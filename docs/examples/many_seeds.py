"""Four seeds of LMSP, with all their steps and task boundaries, as one compiled program."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxcl import methods

model = nn.Sequential([nn.Dense(16), nn.tanh, nn.Dense(2)])
method, optimizer = methods.lmsp(anchors=4, rank=16, top_k=4, max_rank=16), optax.adam(1e-2)


def loss_fn(outputs: Array, labels: Array) -> Array:
    """The mean loss of a batch."""
    return optax.l2_loss(outputs, labels).mean()


def train(key: Array, state: methods.MethodState, params: dict, task: methods.Task) -> tuple:
    """Takes 300 steps on one task, and returns the method's state and the parameters."""

    def step(carry: tuple, key: Array) -> tuple:
        batch = task.take(jax.random.choice(key, task.size, (32,)))
        *carry, loss = method.step.take_step(optimizer, *carry, methods.Step(key, batch))
        return tuple(carry), loss

    variables = methods.Variables(params, extra=state.extra)
    start = state.plan, variables, method.step.optimizer(optimizer).init(variables)
    (plan, variables, _), _ = jax.lax.scan(step, start, jax.random.split(key, 300))
    return state.replace(plan=plan, extra=variables.extra), variables.params


def run(key: Array, tasks: list[methods.Task]) -> Array:
    """Learns the tasks in turn from one seed, and returns the final loss on each."""
    params = model.init(key, tasks[0].inputs)
    state = method.init(params, tasks[0])
    for task in tasks:
        key, before_key, train_key, after_key = jax.random.split(key, 4)
        state = method.before_task(before_key, state, params, task)
        params = method.start_params(state, params)
        state, params = train(train_key, state, params, task)
        state = method.after_task(after_key, state, params, task)
    return jnp.stack([t.loss(method.task_params(state, params, i)) for i, t in enumerate(tasks)])


def main() -> None:
    """Prints the losses, which have a row for each seed and a column for each task."""
    inputs = jax.random.normal(jax.random.key(0), (256, 8))
    tasks = [methods.Task(model.apply, loss_fn, inputs, sign * inputs[:, :2]) for sign in (1, -1)]
    losses = jax.jit(jax.vmap(run, (0, None)))(jax.random.split(jax.random.key(1), 4), tasks)
    print(losses)
    assert losses.max() < 0.02


if __name__ == "__main__":
    main()
