"""Experience replay (ER), which mixes stored examples into every batch."""

import jax
import jax.numpy as jnp

from jaxcl._utils.checks import check_count
from jaxcl.methods.base import Method, Step, StepRule, Variables
from jaxcl.methods.chains import train_params
from jaxcl.methods.replay.buffer import offer
from jaxcl.methods.replay.rehearsal import Replay, replay_key, replay_method

_MOST_OFFERS = 2**30


def er(*, capacity: int = 1000, batch_size: int = 10) -> Method:
    """Trains on each batch together with old examples, which are kept by reservoir sampling.

    From Chaudhry et al., "On Tiny Episodic Memories in Continual Learning" (2019), where it is
    called ER-Reservoir. An example gets another chance to be stored in every epoch.

    Args:
        capacity: The number of stored examples.
        batch_size: How many of them join each batch.
    """
    check_count("batch_size", batch_size)

    def before_step(plan: Replay, variables: Variables, step: Step) -> tuple[Replay, Step]:
        (draw_key, offer_key), batch = jax.random.split(replay_key(step)), step.batch
        old = plan.buffer.draw(draw_key, batch, batch_size, among=plan.buffer.is_filled)
        # The very first batch has only itself to replay.
        itself = batch.take(jnp.arange(batch_size) % batch.size)
        old = jax.tree.map(lambda x, y: jnp.where(plan.offered > 0, x, y), old, itself)
        joined = jax.tree.map(lambda *parts: jnp.concatenate(parts), batch, old)
        buffer = offer(plan.buffer, offer_key, batch, owner=plan.finished, offered=plan.offered)
        offered = jnp.minimum(plan.offered + batch.size, _MOST_OFFERS)
        return plan.replace(buffer=buffer, offered=offered), step._replace(batch=joined)

    step = StepRule(before_step=before_step, optimizer=train_params)
    return replay_method(step, capacity=capacity)
