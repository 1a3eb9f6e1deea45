"""Tunes the methods of a benchmark's grid in four runs each, on validation data.

On `cifar100_quick`, `kl_budget` has its runs in `experiments.limit`, which also measures its KL.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from experiments.command import Experiment, Shown, run
from experiments.comparison import with_column
from experiments.limit.sweep import SEED
from experiments.rows import Row
from jaxcl.reporting.tables import Rows, results_table

Settings = Mapping[str, Any]


class Grid(NamedTuple):
    """A benchmark's tuning runs.

    Attributes:
        protocol: The changes to the protocol that all of them share.
        tie: One run cannot tell apart settings whose ACC differs by fewer points than this.
        settings: Each method's four settings. The first is its authors', or else our default.
    """

    protocol: Settings
    tie: float
    settings: Mapping[str, Sequence[Settings]]


def _each(names: str, *values: Sequence[Any]) -> list[Settings]:
    return [dict(zip(names.split(), row, strict=True)) for row in values]


def _rates(*rates: float) -> list[Settings]:
    return [{"learning_rate": rate} for rate in rates]


_USUAL, _MORE, _ONE = (0.95, 0.99, 0.99), (0.98, 0.995, 0.995), (1.0,)
_ENERGIES = _each(
    "energy learning_rate", (_USUAL, 0.01), (_MORE, 0.01), (_USUAL, 0.003), (_MORE, 0.03)
)
_TRUST_REGIONS = _each(
    "energy scaling_rate",
    *((energy, rate) for energy in (_USUAL, _MORE) for rate in (_ONE, (4.0, 0.3, 0.1))),
)
_ON_IMAGES = _each("energy scaling_rate", *(((e,), (r,)) for e in (0.97, 0.9) for r in (1.0, 4.0)))

GRIDS = {
    "pmnist": Grid(
        {"evaluate_on": "validation"},
        0.0,
        {
            "finetune": _rates(0.01, 0.003, 0.001, 0.0003),
            "multitask": _rates(0.1, 0.03, 0.01, 0.003),
            "separate": _rates(0.01, 0.02, 0.04, 0.08),
            "owm": _each("alpha", *(((alpha,),) for alpha in (1.0, 10.0, 30.0, 100.0))),
            "ewc": _each(
                "weight learning_rate", (1e3, 0.03), (1e3, 0.01), (3e3, 0.01), (3e2, 0.01)
            ),
            "agem": _rates(0.1, 0.01, 0.003, 0.001),
            "er": _rates(0.1, 0.01, 0.003, 0.001),
            "gpm": _ENERGIES,
            "sgp": _ENERGIES,
            "trgp": _TRUST_REGIONS,
            "cuber": _TRUST_REGIONS,
            "lmsp": _each(
                "cut scaling_rate correlation_threshold",
                (0.25, _ONE, 0.5),
                (0.25, (4.0, 2.0, 0.3), 0.5),
                (0.03, (4.0, 2.0, 0.3), 0.5),
                (0.03, (4.0, 2.0, 0.3), 1.0),
            ),
            "kl_budget": _each(
                "max_kl learning_rate", (0.04, 0.01), (0.04, 0.03), (0.02, 0.01), (0.08, 0.01)
            ),
        },
    ),
    "cifar100_quick": Grid(
        {"tasks": 4, "validation_share": 0.2, "evaluate_on": "validation"},
        0.5,
        {
            **dict.fromkeys(("finetune", "er"), _rates(0.05, 0.025, 0.01, 0.005)),
            **dict.fromkeys(("multitask", "separate", "hat"), _rates(0.05, 0.025, 0.1, 0.2)),
            "gpm": [{"energy": (energy,)} for energy in (0.97, 0.94, 0.9, 0.8)],
            "trgp": _ON_IMAGES,
            "cuber": _ON_IMAGES,
            "lmsp": _each(
                "cut scaling_rate", *((c, (r,)) for c in (0.25, 0.5) for r in (1.0, 4.0))
            ),
        },
    ),
}


def _text(value: float | tuple[float, ...]) -> str:
    return "/".join(map(_text, value)) if isinstance(value, tuple) else f"{value:g}"


def rows(benchmark: str) -> Mapping[str, Row]:
    """Returns a row for each setting of each method."""
    grid, found = GRIDS[benchmark], {}
    for method, choices in grid.settings.items():
        for settings in choices:
            name = " ".join([method, *(f"{key}={_text(value)}" for key, value in settings.items())])
            options = dict(settings)
            rate = {key: options.pop(key) for key in {"learning_rate"} & settings.keys()}
            found[name] = Row(method, settings=options, protocol={**grid.protocol, **rate})
    return found


def chosen(results: Rows) -> dict[str, str]:
    """Returns each method's row with the highest BWT, among those that tie for its highest ACC."""
    scores = {name: runs[0] for name, runs in results.items()}
    best = {}
    for method in {score["method"] for score in scores.values()}:
        own = {name: score for name, score in scores.items() if score["method"] == method}
        least = max(score["acc"] - GRIDS[score["benchmark"]].tie for score in own.values())
        tied = [name for name in own if own[name]["acc"] >= least]
        best[method] = max(tied, key=lambda name: scores[name]["bwt"] or 0)
    return best


def show(results: Rows) -> Shown:
    """Returns the validation scores of every setting, and marks the chosen ones."""
    table = results_table(results, ("ACC", "BWT"), title="Setting")
    best = chosen(results).values()
    marks = {name: "Yes" if name in best else None for name in results}
    return {"tuning": with_column(table, "Chosen", marks)}


EXPERIMENT = Experiment(tuple(GRIDS), rows, show, seeds=(SEED,))

if __name__ == "__main__":
    run(EXPERIMENT)
