"""Trains the runs of a comparison, chooses among them, and stores their scores."""

import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
from absl import logging

from experiments.language import scores, texts
from experiments.language.pretrained import load_model
from experiments.language.settings import REPEATED, Methods, Protocol, Run, choose
from experiments.language.training import fine_tune
from experiments.store import Results, StoredRun, digest
from jaxcl import tuning
from jaxcl._utils.files import write_text
from jaxcl.tuning.reading import read_examples

_SPLITS = ("validation", "test")


@dataclasses.dataclass(frozen=True)
class Trainer:
    """Trains and scores tunes in a row, of which the nth learns the nth group of intents.

    Attributes:
        checkpoint: The pretrained model's name or folder.
        data_dir: The folder with WikiText-2 and CLINC150.
        scratch: The folder for the data files and the tuned models.
        protocol: The data and the budget.
    """

    checkpoint: str
    data_dir: Path
    scratch: Path
    protocol: Protocol

    def _data(self, split: str, group: int, count: int | None = None) -> Path:
        records = texts.intents(self.data_dir, split, group, self.protocol.intents, count)
        path = self.scratch / f"{split}-{group}.jsonl"
        write_text(path, "\n".join(map(json.dumps, records)))
        return path

    def folder(self, runs: Sequence[Run]) -> str | Path:
        """Returns the model after these tunes, and trains it if it is missing."""
        if not runs:
            return self.checkpoint
        if (output := self.scratch / digest(_settings(self.protocol, runs))).exists():
            return output
        start, run, data = self.folder(runs[:-1]), runs[-1], self._data("train", len(runs) - 1)
        logging.info("Training %s", runs)
        options: dict[str, Any] = {
            "steps": self.protocol.steps,
            "batch_size": self.protocol.batch_size,
            "learning_rate": run.rate,
            "lora_rank": run.lora_rank,
            "held_out": 0,
        }
        if run.max_kl:
            tuning.tune(start, data, output=output, max_kl=run.max_kl, **options)
        else:
            plain = tuning.Options(**options)
            fine_tune(load_model(start), data, plain, penalty=run.penalty).save(output)
        jax.clear_caches()  # Compiled steps would add up to more than the memory.
        return output

    def score(self, runs: Sequence[Run], split: str) -> Results:
        """Scores the first group of intents, any later one, and the drift from the first model."""
        model, index = load_model(self.folder(runs)), _SPLITS.index(split)

        def answers(group: int) -> Results:
            path = self._data(split, group, self.protocol.requests[index])
            length = model.design.context
            examples = read_examples(path, model.tokenizer, window=length, max_length=length)
            return scores.answers(model, examples)

        old = texts.wikitext(self.data_dir, split), self.protocol.old_tokens[index]
        results = {**answers(0), "kl": scores.drift(load_model(self.checkpoint), model, *old)}
        return {**results, "later": answers(1)} if len(runs) > 1 else results


def _settings(protocol: Protocol, runs: Sequence[Run]) -> Results:
    return {"protocol": dataclasses.asdict(protocol), "runs": list(map(dataclasses.asdict, runs))}


class Scores(NamedTuple):
    """A comparison's results: each method's runs on validation data, and the test's rows."""

    validation: dict[str, list[tuple[Run, Results]]]
    test: dict[str, Results]


def compare(
    methods: Methods,
    protocol: Protocol,
    folder: Path,
    score: Callable[[Sequence[Run], str], Results] | None = None,
) -> Scores:
    """Returns the scores in `folder`, and adds those that are missing by `Trainer.score`.

    Only the run that is chosen on validation data is ever tested.

    Raises:
        ValueError: If a score is missing, and there is no `score`.
    """

    def stored(runs: Sequence[Run], split: str) -> Results:
        settings = {**_settings(protocol, runs), "split": split}
        file = StoredRun(folder / f"{digest(settings)}.json", settings)
        if score:
            return file.read_or_train(functools.partial(score, runs, split))
        if (results := file.read()) is None:
            raise ValueError(f"{folder} lacks some results. To make them, pass --checkpoint.")
        return results

    found, chosen = Scores({}, {"Pretrained": stored([], "test")}), {}
    for name, runs in methods.items():
        validated = [stored([run], "validation") for run in runs]
        found.validation[name] = list(zip(runs, validated, strict=True))
        chosen[name] = choose(runs, validated)
        found.test[name] = stored([chosen[name]], "test")
    for name in REPEATED:
        found.test[f"{name}, twice"] = stored([chosen[name]] * 2, "test")
    return found
