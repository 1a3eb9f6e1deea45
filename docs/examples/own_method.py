"""A method of your own, trained by jaxcl's loop."""

import jax
import numpy as np
import optax

from jaxcl import benchmarks, methods, training


def stay_close(*, weight: float = 1.0) -> methods.Method:
    """Penalises the distance from the last task's parameters."""

    def penalty(plan: optax.Params, variables: methods.Variables, step: methods.Step) -> jax.Array:
        return (
            0.0
            if plan is None
            else weight * optax.tree.norm(optax.tree.sub(variables.params, plan), squared=True)
        )

    return methods.Method(
        step=methods.StepRule(penalty=penalty),
        after_task=lambda key, state, params, task: state.replace(plan=params),
    )


labels = np.arange(200) % 4
stream = benchmarks.make_stream(
    benchmarks.make_dataset(np.eye(4)[labels], labels), tasks=2, width=2
)
schedule = training.Schedule(epochs=5, batch_size=8, learning_rate=0.1)
outcome = training.learn_tasks(
    jax.random.key(0), stay_close(), stream.params, stream.tasks, schedule=schedule
)
assert outcome.accuracy[-1][0] == 100
