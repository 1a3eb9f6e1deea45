"""A schedule for jaxcl's loop, with an optax chain as its optimizer."""

import optax

from jaxcl import training


def clipped_adam(learning_rate: float) -> optax.GradientTransformation:
    """The loop calls this with a traced learning rate."""
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(learning_rate))


schedule = training.Schedule(
    epochs=20, batch_size=32, learning_rate=1e-3, optimizer=clipped_adam, milestones=(10,)
)
assert schedule.rates(task=0, stage=0, epoch=10).weights == 5e-4  # Halved at the milestone.
