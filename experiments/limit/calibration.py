"""Trains each model under both kinds of limit, and measures how far its old predictions move.

    python -m experiments.limit.calibration --data_dir=DIR --text_dir=DIR --checkpoint=DIR

Finished runs in --workdir are not repeated, and need no data.
"""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import optax
from absl import app, flags

import jaxcl
from experiments.limit.transfers import TRANSFERS, Folders, Transfer, train
from experiments.store import Results, StoredRun, read_json
from jaxcl._utils.pytrees import PyTree, leaves_by_path
from jaxcl.reporting.cells import Cell, Mean, Table

LIMITS = (0.01, 0.1)
# The weight of a penalty on the divergence of further old inputs, and how many batches those are.
PENALTY, _PENALIZED_BATCHES = 10.0, 4
_PENALIZED = ("rotated", "fashion", "alexnet", "transformer")
_TITLES = {
    "permuted": "MLP, permuted digits",
    "rotated": "MLP, rotated digits",
    "fashion": "MLP, Fashion-MNIST",
    "classes": "MLP, new classes",
    "alexnet": "AlexNet",
    "resnet": "ResNet-18",
    "transformer": "Pooled transformer",
    "distilgpt2": "distilgpt2 (loss)",
}


def _measure(transfer: Transfer, params: PyTree) -> dict[str, float]:
    def divergence(batches: Sequence[Any]) -> float:
        mask = transfer.options.get("input_mask")
        arguments = transfer.apply_fn, transfer.params, params, batches
        return jaxcl.testing.measure_kl(*arguments, input_mask=mask)

    kl = {"probe": divergence(transfer.probe), "fresh": divergence(transfer.fresh)}
    return {**kl, "score": transfer.score(params)}


def calibrate(transfer: Transfer, *, with_penalty: bool) -> Results:
    """Returns the divergences and the new score, before training and after each way to train."""
    model, options = (transfer.apply_fn, transfer.params), transfer.options
    curvature = jaxcl.collect_curvature(
        jax.random.key(0), *model, transfer.old, likelihood="categorical", previous=None, **options
    )
    probe = jaxcl.collect_probe(*model, transfer.probe, **options)

    def run(loss: Any = transfer.loss, **limit: Any) -> dict[str, float]:
        last = jaxcl.limit_forgetting(curvature, **limit) if limit else optax.identity()
        optimizer = optax.chain(transfer.optimizer, last)
        tuned = train(transfer.params, optimizer, loss, transfer.batches, probe=limit.get("probe"))
        return _measure(transfer, tuned)

    results = {
        "start": transfer.score(transfer.params),
        "plain": run(),
        "measured": [run(max_kl=limit, probe=probe) for limit in LIMITS],
        "estimated": [run(max_estimated_kl=limit) for limit in LIMITS],
    }
    if with_penalty:
        further = transfer.old[:_PENALIZED_BATCHES]
        anchor = jaxcl.collect_probe(*model, further, likelihood="categorical", **options)

        def penalized(params: PyTree, batch: Any) -> jax.Array:
            penalty = anchor.divergence(leaves_by_path(params))
            return transfer.loss(params, batch) + PENALTY * penalty

        results["penalized"] = [run(penalized, max_kl=limit, probe=probe) for limit in LIMITS]
    return results


def _stored(folder: Path, name: str) -> StoredRun:
    return StoredRun(folder / "calibration" / f"{name}.json", {"model": name, "limits": LIMITS})


def read_records(folder: Path) -> list[Results]:
    """Returns the results of the models that are finished."""
    return list(filter(None, (read_json(_stored(folder, name).path) for name in TRANSFERS)))


def _cells(records: Sequence[Results]) -> Iterator[tuple[Results, int, list[Cell]]]:
    for record in records:
        for index, limit in enumerate(record["limits"]):
            yield record, index, [_TITLES[record["model"]], f"{limit:g}"]


def _score(record: Results, value: float) -> Mean:
    return Mean(value, digits=2 if record["model"] == "distilgpt2" else 1)


def calibration_table(records: Sequence[Results]) -> Table:
    """Returns the real divergence as a multiple of each limit, and the new task's score."""
    rows = []
    for record, index, names in _cells(records):
        limit, measured, estimated = (
            record[key][index] for key in ("limits", "measured", "estimated")
        )
        rows.append([
            *names,
            *(Mean(measured[inputs] / limit) for inputs in ("probe", "fresh")),
            _score(record, measured["score"]),
            Mean(estimated["fresh"] / limit),
            _score(record, estimated["score"]),
        ])  # fmt: skip
    header = ["Model", "Limit", "Measured: probe", "fresh", "score", "Estimated: fresh", "score"]
    return Table(header, rows)


def context_table(records: Sequence[Results]) -> Table:
    """Returns each new task's score before training, and what training without a limit does."""
    rows: list[list[Cell]] = [
        [
            _TITLES[record["model"]],
            _score(record, record["start"]),
            _score(record, record["plain"]["score"]),
            Mean(record["plain"]["fresh"]),
        ]
        for record in records
    ]
    return Table(["Model", "Score before", "Score without a limit", "KL without a limit"], rows)


def penalty_table(records: Sequence[Results]) -> Table:
    """Returns the scores under a measured limit, without and with the penalty."""
    rows = []
    for record, index, names in _cells([record for record in records if "penalized" in record]):
        for run in (record[key][index] for key in ("measured", "penalized")):
            names += [Mean(run["fresh"] / record["limits"][index]), _score(record, run["score"])]
        rows.append(names)
    return Table(["Model", "Limit", "Without: fresh", "score", "With: fresh", "score"], rows)


def main(argv: Sequence[str]) -> None:
    """Trains the models that are missing, and prints the table of all."""
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}.")
    given = flags.FLAGS
    folders = Folders(*map(Path, (given.data_dir, given.text_dir, given.checkpoint)))

    def run(name: str) -> Results:
        return calibrate(TRANSFERS[name](folders), with_penalty=name in _PENALIZED)

    for name in given.models:
        _stored(Path(given.workdir), name).read_or_train(functools.partial(run, name))
        print(f"Finished {name}", flush=True)
    print(calibration_table(read_records(Path(given.workdir))).markdown())


if __name__ == "__main__":
    flags.DEFINE_multi_enum("models", list(TRANSFERS), list(TRANSFERS), "The models to train.")
    flags.DEFINE_string("data_dir", "data", "The folder with MNIST, Fashion-MNIST and CIFAR-100.")
    flags.DEFINE_string("text_dir", "data", "The folder with WikiText-2 and CLINC150.")
    flags.DEFINE_string("checkpoint", "checkpoints/distilgpt2", "The folder with distilgpt2.")
    flags.DEFINE_string("workdir", "runs/limit", "The folder that holds the runs.")
    app.run(main)
