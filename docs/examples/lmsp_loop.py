"""All of LMSP, with its scaling matrices, in a loop of your own."""

import flax.linen as nn
import jax
import optax
from jax import Array

from jaxcl import methods

model = nn.Sequential([nn.Dense(16), nn.tanh, nn.Dense(2)])


def loss_fn(outputs: Array, labels: Array) -> Array:
    """The mean loss of a batch."""
    return optax.l2_loss(outputs, labels).mean()


def main() -> None:
    """Learns opposite outputs for the same inputs, which projection alone cannot do."""
    key = jax.random.key(0)
    inputs = jax.random.normal(key, (256, 8))
    tasks = [methods.Task(model.apply, loss_fn, inputs, sign * inputs[:, :2]) for sign in (1, -1)]
    params = model.init(key, inputs)

    method, optimizer = methods.lmsp(anchors=4, rank=16), optax.adam(1e-2)
    take_step = jax.jit(method.step.take_step, static_argnums=0)

    state = method.init(params, tasks[0])
    for task in tasks:
        # LMSP has one stage, before which it picks the spaces to scale. LRFR has two.
        for prepare in (method.before_task, *method.later_stages):
            key, before_key, train_key = jax.random.split(key, 3)
            state = prepare(before_key, state, params, task)
            params = method.start_params(state, params)  # Only AdNS changes them.
            plan, variables = state.plan, methods.Variables(params, extra=state.extra)
            opt_state = method.step.optimizer(optimizer).init(variables)
            for step_key in jax.random.split(train_key, 300):
                batch = task.take(jax.random.choice(step_key, task.size, (32,)))
                plan, variables, opt_state, _ = take_step(
                    optimizer, plan, variables, opt_state, methods.Step(step_key, batch)
                )
            params, state = variables.params, state.replace(plan=plan, extra=variables.extra)
        key, merge_key, after_key = jax.random.split(key, 3)
        state, params = method.after_stages(merge_key, state, params, task)  # Only for merge=True.
        state = method.after_task(after_key, state, params, task)  # Fits the local spaces.

    for index, task in enumerate(tasks):
        loss = task.loss(method.task_params(state, params, index))  # With the task's own scaling.
        print(f"Task {index + 1}: loss {loss:.4f}")
        assert loss < 0.01


if __name__ == "__main__":
    main()
