"""Turns one JSON record of a text, a completion or a conversation into examples."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxcl.errors import InputError
from jaxcl.pretrained import Tokenizer
from jaxcl.tuning.rows import Example, windows

Record = Mapping[str, Any]

_ROLES = ("system", "user", "assistant", "tool")


def _text(record: Record, key: str) -> str:
    if not isinstance(text := record.get(key), str) or not text.strip():
        raise InputError(f'"{key}" must be text that is not empty, got {text!r:.40}')
    return text.encode(errors="replace").decode()


def _answered(prompt: list[int], whole: list[int]) -> Example:
    """Scores what follows the prompt, whose last token may have merged with the answer's first."""
    differences = (i for i, (a, b) in enumerate(zip(prompt, whole, strict=False)) if a != b)
    return Example.of(whole, next(differences, len(prompt)))


def _message(tokenizer: Tokenizer, message: Any) -> Record:
    """Checks a message, and returns it with its content as one text."""
    if not isinstance(message, dict) or message.get("role") not in _ROLES:
        raise InputError(f"each message needs a role among {_ROLES}, got {message!r:.60}")
    if message.get("tool_calls"):
        raise InputError('"tool_calls" are not implemented. Write them into "content"')
    parts = message.get("content")
    if isinstance(parts, list) and all(isinstance(part, dict) for part in parts):
        content = "".join(_text(part, "text") for part in parts)
    else:
        content = "" if (message["role"], parts) == ("system", "") else _text(message, "content")
    if control := [text for text in tokenizer.special.values() if text in content]:
        raise InputError(f"a message holds {control[0]}, which would act as a control token")
    return {**message, "content": content}


def _conversation(tokenizer: Tokenizer, given: Sequence[Any], first: int = 0) -> Iterator[Example]:
    """Trains the answers from message `first` on, except those with a "weight" of 0.

    That is one example, or more if the template rewrites earlier answers, as Qwen3's does.
    """
    messages, examples = [_message(tokenizer, message) for message in given], list[Example]()
    for index, message in enumerate(messages[first:], first):
        if message["role"] != "assistant" or message.get("weight") == 0:
            continue
        prompt = tokenizer.chat(messages[:index], prompt=True)
        example = _answered(prompt, tokenizer.chat(messages[: index + 1]))
        if examples and np.array_equal(known := examples[-1].tokens, example.tokens[: len(known)]):
            example.is_scored[: len(known)] |= examples.pop().is_scored
        examples.append(example)
    yield from examples or [_answered(prompt := tokenizer.chat(messages, prompt=True), prompt)]


def _messages(record: Record, key: str) -> list[Any]:
    if not isinstance(messages := record.get(key), list) or not messages:
        raise InputError(f'"{key}" must be a list of {{"role": ..., "content": ...}}')
    return messages


def examples_of(tokenizer: Tokenizer, record: Record, window: int) -> list[Example]:
    """Returns a record's examples. A text is cut into windows."""
    # An exported table has a null for each column that a row does not use.
    record = {key: value for key, value in record.items() if value is not None}
    if record.get("tools"):
        raise InputError('"tools" are not implemented. Describe them in a system message')
    system = [{"role": "system", "content": record["system"]}] if record.get("system") else []
    if "messages" in record:
        return list(_conversation(tokenizer, system + _messages(record, "messages")))
    if isinstance(record.get("prompt"), list):
        asked = system + _messages(record, "prompt")
        answers = _messages(record, "completion") if "completion" in record else []
        return list(_conversation(tokenizer, asked + answers, len(asked)))
    if system:
        raise InputError('"system" needs "messages", since no chat template is applied otherwise')
    if "completion" in record or "prompt" in record:
        prompt = tokenizer.encode(text := _text(record, "prompt"))
        if "completion" not in record:
            return [_answered(prompt, prompt)]
        whole = tokenizer.encode(text + _text(record, "completion"))
        return [_answered(prompt, [*whole, tokenizer.end])]
    if "text" not in record:
        raise InputError('there is none of "text", "prompt" with "completion", or "messages"')
    return windows([*tokenizer.encode(_text(record, "text")), tokenizer.end], window)
