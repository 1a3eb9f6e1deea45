"""Reads plain text, or JSONL with texts, completions or conversations, as examples."""

import collections
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxcl._data.streams.records import json_records, open_text, table_format
from jaxcl._utils.files import reading
from jaxcl.errors import DataWarning, InputError
from jaxcl.pretrained import Tokenizer
from jaxcl.tuning.records import examples_of
from jaxcl.tuning.rows import Example, windows

_RECORD = re.compile(r'[\s\[]*\{\s*(".*)?"(text|prompt|messages)"\s*:')
_MAX_HELD_OUT_TOKENS = 2048


def is_jsonl(path: Path) -> bool:
    """Returns whether a file holds records, and not plain text."""
    return path.name.lower().removesuffix(".gz").endswith((".jsonl", ".json", ".ndjson"))


def read_text(path: Path) -> str:
    """Returns a plain text file's content, with one kind of line break."""
    if table_format(path) or path.suffix.lower() in (".parquet", ".arrow", ".xlsx"):
        raise InputError(
            f"{path} is a table. Convert it to JSONL, or to plain text in a .txt file."
        )
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name its files, as in {path}/*.txt.")
    with reading(path), open_text(path) as file:
        if not (text := "".join(line.rstrip("\r\n") + "\n" for line in file).strip("\n")).strip():
            raise InputError("it is empty")
        if "\0" in text:
            raise InputError("it holds zero bytes, as UTF-16 does. Save it as UTF-8")
        if _RECORD.match(text):
            raise InputError("it holds JSON records. Give it a name that ends in .jsonl")
    return text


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
                found = examples_of(tokenizer, record, window)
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
            late = f"it has no example whose answer starts within {max_length} tokens"
            raise InputError(late if long else "it is empty")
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
