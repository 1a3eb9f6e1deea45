"""Trains under AdamW and the limit, and resumes exactly from its last checkpoint."""

import functools
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array
from tqdm import tqdm

import jaxcl
from jaxcl._utils.devices import sharded
from jaxcl._utils.files import reading, replacing
from jaxcl.errors import NotFiniteError
from jaxcl.pretrained import LanguageModel
from jaxcl.tuning.placement import placed
from jaxcl.tuning.protection import Protection
from jaxcl.tuning.rows import Rows, logits, stacked, token_losses


class Schedule(NamedTuple):
    """A step has `batch_size` rows, whose gradients are taken `pass_size` rows at a time."""

    steps: int
    learning_rate: float
    batch_size: int
    pass_size: int
    remat: bool
    seed: int

    def optimizer(self) -> optax.GradientTransformation:
        """Returns AdamW with clipping, a short warm-up and cosine decay."""
        peak, steps = self.learning_rate, self.steps
        rate = optax.warmup_cosine_decay_schedule(
            peak / 4, peak, 1 + steps // 20, 1 + steps, peak / 10
        )
        return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, weight_decay=0.0))

    def batch(self, rows: Rows, step: int) -> Rows:
        """Returns a step's rows as (passes, rows, length). Each epoch has its own order."""
        count, start = len(rows.tokens), step * self.batch_size
        epochs = range(start // count, (start + self.batch_size) // count + 1)
        order = np.concatenate(
            [np.random.default_rng([self.seed, e]).permutation(count) for e in epochs]
        )
        chosen = order[start % count :][: self.batch_size]
        return stacked(Rows(*(array[chosen] for array in rows)), self.pass_size)


def split(model: LanguageModel) -> tuple[nnx.GraphDef[LanguageModel], nnx.State, nnx.State]:
    """Separates what is trained: the adapters if there are any, and else the blocks' matrices."""
    matrices = nnx.All(nnx.PathContains("blocks"), nnx.PathContains("kernel"))
    trained = nnx.LoRAParam if nnx.state(model, nnx.LoRAParam) else matrices
    graph, *parts = nnx.split(model, trained, ...)
    return graph, parts[0], parts[1]


def limited(schedule: Schedule, protection: Protection) -> optax.GradientTransformationExtraArgs:
    """Returns the whole chain."""
    curvature, probes, limits = protection
    limit = jaxcl.limit_forgetting(curvature, max_kl=limits, probe=probes)
    return optax.chain(schedule.optimizer(), limit)


def make_step(graph: nnx.GraphDef[LanguageModel], optimizer: Any) -> Any:
    """Compiles `step((params, opt_state), frozen, batch, **extra) -> (params, opt_state), loss`."""

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state: Any, frozen: nnx.State, batch: Rows, **extra: Any) -> tuple[Any, Array]:
        params, opt_state = state

        @jax.value_and_grad
        def loss(params: nnx.State, rows: Rows) -> Array:
            outputs = sharded(logits(nnx.merge(graph, params, frozen), sharded(rows)))
            return token_losses(outputs, rows).sum() / batch.is_scored.sum()

        def accumulate(total: Any, rows: Rows) -> tuple[Any, None]:
            return optax.tree.add(total, loss(params, rows)), None

        if len(batch.tokens) == 1:
            value, gradients = loss(params, Rows(*(array[0] for array in batch)))
        else:
            zero = jnp.float32(0), optax.tree.zeros_like(params)
            (value, gradients), _ = jax.lax.scan(accumulate, zero, batch)
        updates, opt_state = optimizer.update(gradients, opt_state, params, **extra)
        return (optax.apply_updates(params, updates), opt_state), value

    return step


def _restore(path: Path, state: Any) -> tuple[int, Any]:
    leaves, structure = jax.tree.flatten(state)
    with reading(path), np.load(path) as stored:
        for index, leaf in enumerate(leaves):
            leaf.delete()
            leaves[index] = jax.device_put(stored[f"arr_{index}"], leaf.sharding)
        return int(stored["steps"]), jax.tree.unflatten(structure, leaves)


def train(
    model: LanguageModel,
    rows: Rows,
    protection: Protection,
    schedule: Schedule,
    checkpoint: Path,
    interval: float,
) -> tuple[LanguageModel, list[float]]:
    """Returns a trained copy of the model, and the divergence that each probe measures on it.

    `checkpoint` is written every `interval` seconds.
    """
    model.remat = schedule.remat
    (graph, params, frozen), optimizer = split(model), limited(schedule, protection)
    state = jax.tree.map(jnp.copy, params), optimizer.init(params)
    state, step = placed(state), make_step(graph, optimizer)
    start, state = _restore(checkpoint, state) if checkpoint.exists() else (0, state)
    saved, probes = time.monotonic(), placed(protection.probes)
    title = f"Resuming after step {start}" if start else "Training"
    bar = tqdm(range(start, schedule.steps), title, total=schedule.steps, initial=start)
    for index in bar:
        if is_last := index + 1 == schedule.steps:  # The last step is always measured.
            state = optax.tree.set(state, wait=optax.tree.get(state, "wait") * 0)
        batch = schedule.batch(rows, index)
        state, loss = step(placed(state), frozen, batch, probe=probes)
        if not np.isfinite(loss):
            raise NotFiniteError(f"The loss is {loss} at step {index + 1}. Lower --learning_rate.")
        divergences = " ".join(f"{kl:.4f}" for kl in optax.tree.get(state, "kl").tolist())
        bar.set_postfix_str(f"loss {loss:.3f}, KL {divergences}", refresh=False)
        if is_last or time.monotonic() - saved >= interval:
            with replacing(checkpoint) as file:
                np.savez(file, *jax.tree.leaves(state), steps=index + 1)
            saved = time.monotonic()
    return nnx.merge(graph, state[0], frozen), optax.tree.get(state, "kl").tolist()
