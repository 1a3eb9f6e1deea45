"""The baselines. They have the rows, the order, the trained weights and the optimizer of a tune."""

import functools
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from experiments.language.pretrained import Model, with_lora
from jaxcl.tuning import Options, job, protection, rows, training

# Each step of the penalty reads this many rows of samples, of about 128 tokens each.
_PENALISED_ROWS = 2


def next_token_loss(model: Model, batch: np.ndarray | Array) -> Array:
    """Returns the cross-entropy on tokens (n, length + 1), in nats a token."""
    logits = model(jnp.asarray(batch[:, :-1]))
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()


def divergence(old: Model, new: Model, batch: rows.Rows) -> Array:
    """Returns the mean KL(old ‖ new) of a batch's scored predictions."""
    before, after = (jax.nn.log_softmax(rows.logits(model, batch)) for model in (old, new))
    kl = optax.losses.kl_divergence_with_log_targets(after, before)
    return jnp.mean(kl, where=batch.is_scored)


def _own_samples(model: Model) -> rows.Rows:
    """Returns all the samples that a tune would use, for its probes and for its curvature."""
    with tempfile.TemporaryDirectory() as workdir:
        samples, _ = protection.collect_kept(model, [], Path(workdir))
    examples = [example for _, kept in samples for example in (*kept.probe, *kept.curvature)]
    return rows.pack(examples, min(rows.SHORT, model.design.context))


def fine_tune(base: Model, data: Path, options: Options, *, penalty: float = 0.0) -> Model:
    """Trains without a limit, and adds `penalty` times the divergence on the model's samples."""
    planned, rank = job.prepare(base, [data], options), options.lora_rank
    model = with_lora(base, rank=rank, rngs=nnx.Rngs(options.seed)) if rank else base
    (graph, params, frozen), schedule = training.split(model), planned.schedule
    optimizer, samples = schedule.optimizer(), _own_samples(base) if penalty else None

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state: Any, frozen: nnx.State, base: Model, new: rows.Rows, old: Any) -> Any:
        def loss(params: nnx.State) -> Array:
            model = nnx.merge(graph, params, frozen)
            value = rows.token_losses(rows.logits(model, new), new).sum() / new.is_scored.sum()
            return value + penalty * divergence(base, model, old) if penalty else value

        params, opt_state = state
        updates, opt_state = optimizer.update(jax.grad(loss)(params), opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    def batch(source: rows.Rows, size: int, index: int) -> rows.Rows:
        in_one_pass = schedule._replace(batch_size=size, pass_size=size)
        return rows.Rows(*(array[0] for array in in_one_pass.batch(source, index)))

    state = jax.tree.map(jnp.copy, params), optimizer.init(params)
    for index in range(schedule.steps):
        new = batch(planned.packed, schedule.batch_size, index)
        old = samples and batch(samples, _PENALISED_ROWS, index)
        state = jax.block_until_ready(step(state, frozen, base, new, old))
    return nnx.merge(graph, state[0], frozen)
