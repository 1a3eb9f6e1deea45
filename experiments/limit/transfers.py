"""Models that have learnt one task, each with a second task that it is about to learn."""

import functools
import gzip
import json
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from experiments.language.pretrained import load_model, load_tokenizer
from experiments.language.texts import python_source, sample_batches, wikitext
from experiments.language.training import next_token_loss
from jaxcl._data.published.loading import load_dataset
from jaxcl._networks.architectures import AlexNet, PreActivationResNet
from jaxcl._networks.layers import cross_entropy
from jaxcl._utils.pytrees import PyTree

Loss = Callable[[PyTree, Any], Array]
Pair = tuple[Any, Any]

_BATCH_SIZE, _WORDS, _LENGTH = 50, 4096, 16


class Folders(NamedTuple):
    """Where the image data sets, the texts and distilgpt2's checkpoint are."""

    images: Path
    texts: Path
    checkpoint: Path


class Transfer(NamedTuple):
    """A model that knows an old task, and how it is trained on a new one.

    Attributes:
        apply_fn: Gives the old task's logits.
        params: The parameters after the old task.
        old: Batches of its training inputs, for the curvature.
        probe: Batches of held-out old inputs, for a probe.
        fresh: Batches of further held-out old inputs, which only the final measurement sees.
        loss: The new task's, as `loss(params, batch)`.
        batches: One batch of the new task for each step.
        optimizer: The optimizer without a limit.
        score: The new task's held-out accuracy in percent, or a language model's loss.
        options: What the collectors must be told about the model.
    """

    apply_fn: Callable[[PyTree, Any], Array]
    params: PyTree
    old: Sequence[Any]
    probe: Sequence[Any]
    fresh: Sequence[Any]
    loss: Loss
    batches: Sequence[Any]
    optimizer: optax.GradientTransformation
    score: Callable[[PyTree], float]
    options: Mapping[str, Any]


def train(
    params: PyTree,
    optimizer: optax.GradientTransformation,
    loss: Loss,
    batches: Iterable[Any],
    **extra_args: Any,
) -> PyTree:
    """Returns the parameters after one step on each batch."""
    optimizer = optax.with_extra_args_support(optimizer)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: PyTree, state: Any, batch: Any, extra_args: Any) -> tuple[PyTree, Any]:
        gradients = jax.grad(loss)(params, batch)
        updates, state = optimizer.update(gradients, state, params, **extra_args)
        return optax.apply_updates(params, updates), state

    params, state = jax.tree.map(jnp.copy, params), optimizer.init(params)
    for batch in batches:
        params, state = jax.block_until_ready(step(params, state, batch, extra_args))
    return params


def _drawn(examples: Pair, steps: int) -> list[Pair]:
    rows = np.random.default_rng(0).integers(len(examples[1]), size=(steps, _BATCH_SIZE))
    return [(examples[0][batch], examples[1][batch]) for batch in rows]


def _classifier(
    logits: Callable[..., Array],
    params: PyTree,
    tasks: Sequence[tuple[Pair, Pair]],
    *,
    steps: int,
    **options: Any,
) -> Transfer:
    """Trains `logits(params, inputs, task)` on the first of two (training, held-out) tasks."""
    (old, (held_out, _)), (new, (test_inputs, test_labels)) = tasks

    def loss(params: PyTree, batch: Pair, task: int = 1) -> Array:
        return cross_entropy(logits(params, batch[0], task), batch[1])

    def batched(inputs: np.ndarray) -> list[np.ndarray]:
        return list(
            inputs[: len(inputs) // _BATCH_SIZE * _BATCH_SIZE].reshape(
                -1, _BATCH_SIZE, *inputs.shape[1:]
            )
        )

    def score(params: PyTree) -> float:
        predict = jax.jit(functools.partial(logits, task=1))
        guesses = np.concatenate([predict(params, x).argmax(-1) for x in batched(test_inputs)])
        return 100 * float(np.mean(guesses == test_labels[: len(guesses)]))

    optimizer = optax.adam(optax.cosine_decay_schedule(3e-3, 2 * steps))
    params = train(params, optimizer, functools.partial(loss, task=0), _drawn(old, 2 * steps))
    return Transfer(
        apply_fn=functools.partial(logits, task=0),
        params=params,
        old=batched(old[0][:2000]),
        probe=batched(held_out[:500]),
        fresh=batched(held_out[500:2500]),
        loss=loss,
        batches=_drawn(new, steps),
        optimizer=optax.adamw(1e-3),
        score=score,
        options=options,
    )


def _images(name: str, folders: Folders, classes: range, *, first: int = 0) -> tuple[Pair, Pair]:
    """Returns some classes' shuffled training images, and a held-out fifth, less `first`."""
    images, labels = load_dataset(name, folders.images).train
    rows = np.random.default_rng(0).permutation(np.flatnonzero(np.isin(labels, classes)))
    held_out, kept = np.split(rows, [len(rows) // 5])
    train, test = (
        (images[part].astype("f") / 255, labels[part].astype("i") - first)
        for part in (kept, held_out)
    )
    return train, (test[0][:2500], test[1][:2500])


def mlp(folders: Folders, *, new: str) -> Transfer:
    """A 784-100-100-10 MLP that knows MNIST, and learns a task in the same head."""
    old_classes, new_classes = (range(5), range(5, 10)) if new == "classes" else [range(10)] * 2
    order = np.random.default_rng(0).permutation(28 * 28)
    change = {
        "permuted": lambda x: x.reshape(len(x), -1)[:, order].reshape(x.shape),
        "rotated": lambda x: np.rot90(x, axes=(1, 2)),
    }.get(new, lambda x: x)
    train, test = _images("fashion_mnist" if new == "fashion" else "mnist", folders, new_classes)
    tasks = [
        _images("mnist", folders, old_classes),
        ((change(train[0]), train[1]), (change(test[0]), test[1])),
    ]
    network = nn.Sequential([nn.Dense(100), nn.relu, nn.Dense(100), nn.relu, nn.Dense(10)])

    def logits(params: PyTree, images: Array, task: int) -> Any:
        return network.apply(params, images.reshape(len(images), -1))

    transfer = _classifier(
        logits, network.init(jax.random.key(0), np.zeros(784)), tasks, steps=1500
    )
    # Adam moves all logits alike, and so spends the limit before a new class gets ahead.
    return transfer._replace(optimizer=optax.sgd(3e-3)) if new == "classes" else transfer


def convolutional(folders: Folders, *, is_residual: bool) -> Transfer:
    """AlexNet or ResNet-18, which knows ten classes of CIFAR-100 and learns ten in a new head.

    Batch norm uses the statistics of each batch, also to predict.
    """
    network = PreActivationResNet(2, 10, width=8) if is_residual else AlexNet(2, 10, width=16)
    tasks = [_images("cifar100", folders, range(i, i + 10), first=i) for i in (0, 10)]
    variables = network.init(jax.random.key(0), tasks[0][0][0][:2], 0)

    def logits(params: PyTree, images: Array, task: int) -> Any:
        return network.apply({**variables, "params": params}, images, task, mutable=True)[0]

    return _classifier(logits, variables["params"], tasks, steps=150, batch_norm="batch")


class _Transformer(nn.Module):
    """Two pre-norm blocks of width 64 over words, with mean pooling and a head for each task."""

    @nn.compact
    def __call__(self, words: Array) -> list[Array]:
        is_real = words > 0
        x = nn.Embed(_WORDS, 64)(words) + nn.Embed(_LENGTH, 64)(jnp.arange(_LENGTH))
        for _ in range(2):
            x += nn.MultiHeadAttention(4)(nn.LayerNorm()(x), mask=is_real[:, None, None])
            x += nn.Dense(64)(nn.gelu(nn.Dense(128)(nn.LayerNorm()(x))))
        pooled = jnp.mean(nn.LayerNorm()(x), axis=1, where=is_real[..., None])
        return [nn.Dense(30)(pooled) for _ in range(2)]


def pooled_transformer(folders: Folders) -> Transfer:
    """A small transformer that knows 30 intents of CLINC150, and learns 30 in a new head."""

    def read(*parts: str) -> list[dict[str, str]]:
        files = (folders.texts / f"clinc150.{part}.jsonl.gz" for part in parts)
        return [json.loads(x) for f in files for x in gzip.decompress(f.read_bytes()).splitlines()]

    def encode(text: str) -> list[int]:
        words = [1 + zlib.crc32(word.encode()) % (_WORDS - 1) for word in text.split()]
        return (words + [0] * _LENGTH)[:_LENGTH]

    splits = read("train"), read("val", "test")
    intents = sorted({request["label"] for request in splits[0]})

    def examples(requests: list[dict[str, str]], own: list[str]) -> Pair:
        pairs = [(encode(r["text"]), own.index(r["label"])) for r in requests if r["label"] in own]
        words, labels = (np.array(column, np.int32) for column in zip(*pairs, strict=True))
        order = np.random.default_rng(0).permutation(len(labels))
        return words[order], labels[order]

    tasks = [
        (examples(splits[0], intents[i::5]), examples(splits[1], intents[i::5])) for i in (0, 1)
    ]
    params = _Transformer().init(jax.random.key(0), tasks[0][0][0][:1])

    def logits(params: PyTree, words: Array, task: int) -> Any:
        return _Transformer().apply(params, words)[task]

    return _classifier(logits, params, tasks, steps=400, input_mask=lambda words: words > 0)


def distilgpt2(folders: Folders, *, steps: int = 30) -> Transfer:
    """distilgpt2, which learns Python in its blocks and keeps its predictions on WikiText-2."""
    graph, params = nnx.split(load_model(folders.checkpoint))
    encode = load_tokenizer(folders.checkpoint)

    def windows(text: str, count: int) -> list[np.ndarray]:
        return list(sample_batches(encode(text[:2_000_000]), (count, 4, 65)))

    def logits(params: PyTree, tokens: Array) -> Array:
        return nnx.merge(graph, params)(tokens[:, :-1])

    def loss(params: PyTree, tokens: Array) -> Array:
        return next_token_loss(nnx.merge(graph, params), tokens)

    held_out = windows(python_source(folders.texts, "validation"), 8)
    return Transfer(
        apply_fn=logits,
        params=params,
        old=windows(wikitext(folders.texts, "train"), 32),
        probe=windows(wikitext(folders.texts, "validation"), 4),
        fresh=windows(wikitext(folders.texts, "test"), 8),
        loss=loss,
        batches=windows(python_source(folders.texts, "train"), steps),
        optimizer=optax.adamw(3e-4),
        score=lambda params: float(np.mean([jax.jit(loss)(params, x) for x in held_out])),
        options={},
    )


TRANSFERS: Mapping[str, Callable[[Folders], Transfer]] = {
    "permuted": functools.partial(mlp, new="permuted"),
    "rotated": functools.partial(mlp, new="rotated"),
    "fashion": functools.partial(mlp, new="fashion"),
    "classes": functools.partial(mlp, new="classes"),
    "alexnet": functools.partial(convolutional, is_residual=False),
    "resnet": functools.partial(convolutional, is_residual=True),
    "transformer": pooled_transformer,
    "distilgpt2": distilgpt2,
}
