"""Reads plain text, or JSONL with texts, completions or conversations, as examples."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxcl._data.streams.records import json_records, open_text, table_format
from jaxcl._utils.files import reading
from jaxcl.errors import DataWarning, InputError
from jaxcl.pretrained import Tokenizer
from jaxcl.tuning.rows import Example

_ROLES = ("system", "user", "assistant", "tool")
_MAX_HELD_OUT_TOKENS = 2048


def is_jsonl(path: Path) -> bool:
    """Returns whether a file holds records, and not plain text."""
    return path.name.lower().removesuffix(".gz").endswith((".jsonl", ".json", ".ndjson"))


def read_text(path: Path) -> str:
    """Returns a plain text file's content, with one kind of line break."""
    if table_format(path):
        raise InputError(
            f"{path} is a table. Convert it to JSONL, or name it .txt to read it whole."
        )
    with reading(path), open_text(path) as file:
        if not (text := "".join(line.rstrip("\r\n") + "\n" for line in file).strip("\n")).strip():
            raise InputError("it is empty")
    return text


def windows(tokens: Sequence[int], length: int) -> list[Example]:
    """Cuts a text into pieces that overlap by one token, so that each token is predicted once."""
    return [Example.of(tokens[i : i + length]) for i in range(0, len(tokens) - 1, length - 1)]


def _answered(prompt: list[int], whole: list[int]) -> Example:
    """Scores what follows the prompt, whose last token may have merged with the answer's first."""
    differences = (i for i, (a, b) in enumerate(zip(prompt, whole, strict=False)) if a != b)
    return Example.of(whole, next(differences, len(prompt)))


def _conversation(tokenizer: Tokenizer, messages: Any) -> Iterator[Example]:
    """Yields one example, or more if the template rewrites earlier answers, as Qwen3's does."""
    if not isinstance(messages, list) or not messages:
        raise InputError('"messages" must be a list of {"role": ..., "content": ...}')
    for message in messages:
        if not isinstance(message, dict) or message.get("role") not in _ROLES:
            raise InputError(f"each message needs a role among {_ROLES}, got {message!r:.60}")
        content = _text(message, "content")
        if control := [text for text in tokenizer.special.values() if text in content]:
            raise InputError(f"a message holds {control[0]}, which would act as a control token")
    examples: list[Example] = []
    for index in (i for i, message in enumerate(messages) if message["role"] == "assistant"):
        prompt = tokenizer.chat(messages[:index], prompt=True)
        example = _answered(prompt, tokenizer.chat(messages[: index + 1]))
        if examples and np.array_equal(known := examples[-1].tokens, example.tokens[: len(known)]):
            example.is_scored[: len(known)] |= examples.pop().is_scored
        examples.append(example)
    yield from examples or [_answered(prompt := tokenizer.chat(messages, prompt=True), prompt)]


def _text(record: Mapping[str, Any], key: str) -> str:
    if not isinstance(text := record.get(key), str) or not text.strip():
        raise InputError(f'"{key}" must be text that is not empty, got {text!r:.40}')
    return text.encode(errors="replace").decode()


def _examples(tokenizer: Tokenizer, record: Mapping[str, Any], window: int) -> list[Example]:
    if "messages" in record:
        return list(_conversation(tokenizer, record["messages"]))
    if "completion" in record or ("prompt" in record and "text" not in record):
        prompt = tokenizer.encode(text := _text(record, "prompt"))
        if "completion" not in record:
            return [_answered(prompt, prompt)]
        whole = tokenizer.encode(text + _text(record, "completion"))
        return [_answered(prompt, [*whole, tokenizer.end])]
    if "text" not in record:
        raise InputError('there is none of "text", "prompt" with "completion", or "messages"')
    return windows([*tokenizer.encode(_text(record, "text")), tokenizer.end], window)


def read_examples(
    path: Path, tokenizer: Tokenizer, *, window: int, max_length: int, needs_answers: bool = True
) -> list[Example]:
    """Reads a file. Texts are cut into windows, and longer examples end at `max_length` tokens."""
    if not is_jsonl(path):
        return windows([*tokenizer.encode(read_text(path)), tokenizer.end], window)
    examples, long = [], collections.Counter[str]()
    with reading(path):
        for line, record in json_records(path):
            try:
                found = _examples(tokenizer, record, window)
                if needs_answers and not all(example.is_scored.any() for example in found):
                    raise InputError('there is no "completion", or no message of the assistant')
            except InputError as error:
                raise InputError(f"on line {line}, {error}") from error
            for tokens, is_scored in found:
                cut = Example(
                    tokens[:max_length], np.append(is_scored[:-1][: max_length - 1], False)
                )
                is_kept = len(tokens) <= max_length or cut.is_scored.any()
                examples += [cut] * bool(is_kept)
                long["cut" if is_kept else "skipped"] += len(tokens) > max_length
        if not examples:
            raise InputError(f"it has no example whose answer starts within {max_length} tokens")
    if long.total():
        DataWarning.emit(
            f"{long.total():,} examples in {path} have over {max_length:,} tokens. {long['cut']:,} "
            f"are cut there, and {long['skipped']:,} are skipped, since no answer would be left."
        )
    return examples


def hold_out(examples: Sequence[Example], share: float) -> tuple[list[Example], list[Example]]:
    """Shuffles the examples, and returns those to train on, and others that are not among them."""
    shuffled = [examples[index] for index in np.random.default_rng(0).permutation(len(examples))]
    distinct = list({example.tokens.tobytes(): example for example in shuffled}.values())
    held = distinct[: int(share * len(distinct))]
    held = held[
        : 1 + np.searchsorted(np.cumsum([len(x.tokens) for x in held]), _MAX_HELD_OUT_TOKENS)
    ]
    keys = {example.tokens.tobytes() for example in held}
    return [example for example in shuffled if example.tokens.tobytes() not in keys], held
