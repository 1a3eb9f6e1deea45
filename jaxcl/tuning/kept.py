"""Chooses the inputs on which a model must stay as it is, and lets the model continue them."""

import itertools
import re
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from jaxcl.pretrained import LanguageModel
from jaxcl.tuning import reading
from jaxcl.tuning.rows import SHORT, Example

# The tokens that are sampled after a line of text, and after a prompt that awaits an answer.
_CONTINUATION, _ANSWER = 12, 48
_SAMPLED_AT_ONCE = 64


class Source(NamedTuple):
    """Inputs of one kind, which share a probe and a limit.

    Attributes:
        name: What the report calls them.
        seeds: Examples, each with the number of tokens to sample after it.
        budgets: How many tokens each part of `Kept` gets.
        is_respaced: Whether every second example gets spaces around its punctuation. Those have
            a probe of their own, so that neither half dilutes the other.
    """

    name: str
    seeds: list[tuple[Example, int]]
    budgets: tuple[int, int, int] = (4096, 2048, 4096)
    is_respaced: bool = False

    def by_probe(self, kept: "Kept") -> list[tuple[str, "Kept"]]:
        """Returns the name and the examples of each of its probes."""
        if not self.is_respaced:
            return [(self.name, kept)]
        respaced, plain = (Kept(*(part[start::2] for part in kept)) for start in (0, 1))
        return [(self.name, plain), (f"{self.name}, respaced", respaced)]


class Kept(NamedTuple):
    """A source's examples for the probe, for the report, and for the curvature."""

    probe: list[Example]
    fresh: list[Example]
    curvature: list[Example]


def _question(model: LanguageModel, text: str) -> Example:
    tokens = model.tokenizer.chat([{"role": "user", "content": text}], prompt=True)
    return Example.of(tokens, len(tokens))


def own_sources(model: LanguageModel) -> list[Source]:
    """Returns what stands in for the model's training data: its own texts, and its own answers."""
    tokenizer, length = model.tokenizer, min(SHORT, model.design.context)
    # A random first token varies the topic, and gives text as it is in the middle of a document.
    ordinary = np.setdiff1d(np.arange(tokenizer.size), list(tokenizer.special))
    starts = [[*tokenizer.encode(""), t] for t in np.random.default_rng(0).choice(ordinary, 64)]
    seeds = [(Example.of(start), length - len(start)) for start in starts]
    sources = [Source("own text", seeds, (16 * length, 16 * length, 32 * length), True)]
    if tokenizer.template:
        texts = resources.files(__package__).joinpath("questions.txt").read_text("utf-8")
        questions = [_question(model, text) for text in texts.splitlines()]
        length = max(length, *(len(question.tokens) + _ANSWER for question in questions))
        seeds = [(question, length - len(question.tokens)) for question in questions]
        sources.append(Source("own answers", seeds, (16 * length,) * 3))
    return sources


def file_sources(model: LanguageModel, path: Path, max_length: int) -> list[Source]:
    """Reads a file to keep. Plain text counts twice: line by line, and as running text."""
    window = min(SHORT, max_length)
    examples = reading.read_examples(
        path, model.tokenizer, window=window, max_length=max_length, needs_answers=False
    )
    whole = Source(path.name, [(x, 0 if x.is_scored.any() else _ANSWER) for x in examples])
    if reading.is_jsonl(path):
        return [whole]
    lines = [line.strip() for line in reading.read_text(path).split("\n") if line.strip()]
    seeds = []
    for line in dict.fromkeys(lines):
        tokens = model.tokenizer.encode(line)[: max(window - _CONTINUATION, 2)]
        seeds.append((Example.of(tokens), _CONTINUATION))
        if model.tokenizer.template and len((question := _question(model, line)).tokens) < window:
            seeds.append((question, min(_ANSWER, window - len(question.tokens))))
    return [Source(f"{path.name}, by line", seeds), whole]


def take(
    seeds: Sequence[tuple[Example, int]], start: int, budget: int
) -> list[tuple[Example, int]]:
    """Returns seeds from `start` on, going round at most once, until they have `budget` tokens."""
    turned = [*seeds[start % len(seeds) :], *seeds[: start % len(seeds)]]
    sizes = np.cumsum([len(example.tokens) + more for example, more in turned])
    return turned[: 1 + np.searchsorted(sizes, budget)]


def _continued(model: LanguageModel, example: Example, sampled: list[int]) -> Example:
    if not example.is_scored.any() and len(example.tokens) > 2:  # An answer has an end.
        ends = [i + 1 for i, token in enumerate(sampled) if token in model.tokenizer.stops]
        sampled = sampled[: min(ends, default=None)]
    longer = Example.of([*example.tokens, *sampled], len(example.tokens))
    longer.is_scored[: len(example.tokens)] |= example.is_scored
    return longer


def _respaced(model: LanguageModel, example: Example) -> Example:
    """Spaces a text as the model seldom does, which training on code would be free to move."""
    text = model.tokenizer.decode([t for t in example.tokens if t not in model.tokenizer.special])
    text = re.sub(r" ?([^\w ]) ?", r" \1 ", text).replace("  ", " ")
    return Example.of(model.tokenizer.encode(text)[: len(example.tokens)]) if text else example


def sample(model: LanguageModel, source: Source) -> Kept:
    """Divides a source into its parts. If it is small, they differ only in what is sampled."""
    order = np.random.default_rng(0).permutation(len(source.seeds))
    shuffled, parts = [source.seeds[index] for index in order], list[list[tuple[Example, int]]]()
    for budget in source.budgets:
        parts.append(take(shuffled, sum(map(len, parts)), budget))
    examples, context = [example for part in parts for example, _ in part], model.design.context
    wanted = [min(more, context - len(x.tokens)) for part in parts for x, more in part]
    indices = sorted(np.flatnonzero(wanted), key=lambda index: len(examples[index].tokens))
    for start in range(0, len(indices), _SAMPLED_AT_ONCE):
        chunk = indices[start : start + _SAMPLED_AT_ONCE]
        prompts, key = [examples[i].tokens.tolist() for i in chunk], jax.random.key(start)
        length = min(max(wanted[i] for i in chunk), context - max(map(len, prompts)))
        for index, new in zip(chunk, model.generate(prompts, length=length, key=key), strict=True):
            examples[index] = _continued(model, examples[index], new[: wanted[index]])
    if source.is_respaced:
        examples[::2] = [_respaced(model, example) for example in examples[::2]]
    remaining = iter(examples)
    return Kept(*(list(itertools.islice(remaining, len(part))) for part in parts))
