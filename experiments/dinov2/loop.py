"""Learns the tasks one after another, in a plain optax loop with jaxcl's public calls."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

import jaxcl
from experiments.dinov2.tasks import CLASSES_PER_TASK, Task
from jaxcl._data.dataset import Examples
from jaxcl.pretrained import ImageEncoder

Params = dict[str, Any]
Inputs = Array | np.ndarray
Forward = Callable[[Params, Inputs], Array]

_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """The settings of a run.

    Attributes:
        rule: What protects the old tasks: "principal" (GPM), "local" (LMSP) or None.
        head_rate: The heads' peak learning rate.
        first_rate: The backbone's peak learning rate in the first task. Zero freezes it.
        later_rate: The backbone's peak learning rate in later tasks. Zero freezes it.
        weight_decay: AdamW's weight decay on the backbone.
        epochs: Passes that train the backbone with the task's head.
        head_epochs: Passes that then train the head alone.
        batch_size: Images in a step.
        resolution: The side to which images are resized.
        protected_batches: How many of a task's training batches the rule reads.
        tasks: The number of tasks.
        train: Training images of each class.
        held_out: Images of each class to score on.
        evaluate_on: "test" or "validation".
        seed: The seed of the choice of images, their order and the local subspaces.
    """

    rule: str | None = None
    head_rate: float = 0.0
    first_rate: float = 0.0
    later_rate: float = 0.0
    weight_decay: float = 0.05
    epochs: int = 1
    head_epochs: int = 20
    batch_size: int = 40
    resolution: int = 56
    protected_batches: int = 6
    tasks: int = 5
    train: int = 30
    held_out: int = 40
    evaluate_on: str = "test"
    seed: int = 0


class Outcome(NamedTuple):
    """The measurements of a run.

    Attributes:
        accuracy: Row i holds the accuracy (%) on tasks 0..i after task i.
        drift: The relative change of the first task's logits from the end of that task to the end
            of the run, on its "train" and its "held_out" images.
        spaces: What constrained the last task, if anything did.
    """

    accuracy: list[list[float]]
    drift: dict[str, float]
    spaces: jaxcl.Subspaces | None


@functools.partial(jax.jit, static_argnums=(0, 1))
def _embed(graph: nnx.GraphDef[Any], resolution: int, params: Params, images: Inputs) -> Array:
    """Returns the features of uint8 images, which are resized on the device."""
    shape = (len(images), resolution, resolution, 3)
    pixels = jax.image.resize(jnp.asarray(images, jnp.float32) / 255, shape, "bicubic")
    return nnx.merge(graph, params["backbone"])((pixels - _IMAGENET_MEAN) / _IMAGENET_STD)


def _classify(head: Params, features: Inputs) -> Array:
    return features @ head["kernel"] + head["bias"]


def _batches(array: np.ndarray, size: int) -> list[np.ndarray]:
    return np.split(array, range(size, len(array), size))


def _schedule(peak: float, steps: int) -> optax.Schedule:
    return optax.warmup_cosine_decay_schedule(peak / 4, peak, steps // 8, steps)


def _train(
    forward: Forward,
    optimizer: optax.GradientTransformation,
    params: Params,
    inputs: np.ndarray,
    labels: np.ndarray,
    order: Sequence[np.ndarray],
) -> Params:
    """Takes one step for each array of row numbers in `order`, from a new optimizer state."""

    def loss(params: Params, x: Array, y: Array) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(forward(params, x), y).mean()

    @functools.partial(jax.jit, donate_argnames="opt_state")
    def step(
        params: Params, opt_state: optax.OptState, x: Array, y: Array
    ) -> tuple[Params, optax.OptState]:
        updates, opt_state = optimizer.update(jax.grad(loss)(params, x, y), opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    opt_state = optimizer.init(params)
    for rows in order:
        params, opt_state = jax.block_until_ready(
            step(params, opt_state, inputs[rows], labels[rows])
        )
    return params


def _features(config: Config, embed: Forward, params: Params, images: np.ndarray) -> np.ndarray:
    return np.concatenate([embed(params, batch) for batch in _batches(images, config.batch_size)])


def _learn_task(
    config: Config,
    embed: Forward,
    params: Params,
    examples: Examples,
    *,
    rate: float,
    spaces: jaxcl.Subspaces | None,
    rng: np.random.Generator,
) -> Params:
    """Trains {"backbone", "head"} together unless `rate` is zero, and then the head alone."""

    def shuffle(epochs: int) -> list[np.ndarray]:
        passes = (rng.permutation(len(examples.labels)) for _ in range(epochs))
        return [rows for order in passes for rows in _batches(order, config.batch_size)]

    def forward(params: Params, images: Inputs) -> Array:
        return _classify(params["head"], embed(params, images))

    order, head_order = shuffle(config.epochs), shuffle(config.head_epochs)
    if rate:
        parts = {
            "backbone": optax.adamw(_schedule(rate, len(order)), weight_decay=config.weight_decay),
            "head": optax.adam(_schedule(config.head_rate, len(order))),
        }
        optimizer = optax.multi_transform(parts, {name: name for name in parts})
        if spaces is not None:
            optimizer = jaxcl.constrain(jaxcl.project_gradients(spaces), optimizer)
        params = _train(forward, optimizer, params, examples.images, examples.labels, order)

    features = _features(config, embed, params, examples.images)
    optimizer = optax.adam(_schedule(config.head_rate, len(head_order)))
    head = _train(_classify, optimizer, params["head"], features, examples.labels, head_order)
    return {**params, "head": head}


def _protect(
    config: Config,
    embed: Forward,
    params: Params,
    images: np.ndarray,
    *,
    previous: jaxcl.Subspaces | None,
    key: Array,
) -> jaxcl.Subspaces:
    """Adds a task to the protected subspaces. The head stays free, as `embed` does not use it."""
    batches = _batches(images, config.batch_size)[: config.protected_batches]
    if config.rule == "principal":
        moments = jaxcl.collect_moments(embed, params, batches)
        return jaxcl.principal_subspaces(moments, previous=previous, robust=False)  # As published.
    sample_key, anchor_key = jax.random.split(key)
    samples = jaxcl.collect_samples(sample_key, embed, params, batches)
    return jaxcl.local_subspaces(anchor_key, samples, previous=previous)


def learn_tasks(config: Config, model: ImageEncoder, tasks: Sequence[Task]) -> Outcome:
    """Learns each task from its own images, with a head that no other task's optimizer sees."""
    graph, backbone = nnx.split(model)
    embed = functools.partial(_embed, graph, config.resolution)
    shape = (model.width, CLASSES_PER_TASK)
    heads = [{"kernel": jnp.zeros(shape), "bias": jnp.zeros(shape[1:])} for _ in tasks]
    params, spaces = {"backbone": nnx.to_pure_dict(backbone)}, None
    rng = np.random.default_rng(config.seed)

    def logits(head: Params, examples: Examples) -> Array:
        return _classify(head, _features(config, embed, params, examples.images))

    def score(head: Params, examples: Examples) -> float:
        correct = int(np.sum(logits(head, examples).argmax(axis=1) == examples.labels))
        return 100 * correct / len(examples.labels)

    accuracy = []
    for index, task in enumerate(tasks):
        rate = config.later_rate if index else config.first_rate
        params = {**params, "head": heads[index]}
        params = _learn_task(config, embed, params, task.train, rate=rate, spaces=spaces, rng=rng)
        heads[index] = params["head"]
        accuracy.append([score(heads[old], tasks[old].held_out) for old in range(index + 1)])
        if index == 0:
            first_logits = [logits(heads[0], examples) for examples in task]
        if config.rule and index + 1 < len(tasks):
            key = jax.random.fold_in(jax.random.key(config.seed), index)
            spaces = _protect(config, embed, params, task.train.images, previous=spaces, key=key)

    drift = {
        name: float(jnp.linalg.norm(logits(heads[0], examples) - old) / jnp.linalg.norm(old))
        for name, examples, old in zip(Task._fields, tasks[0], first_logits, strict=True)
    }
    return Outcome(accuracy, drift, spaces)
