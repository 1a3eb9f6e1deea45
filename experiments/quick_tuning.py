"""Tunes GPM, TRGP, CUBER and LMSP for `cifar100_quick`, in four runs each on validation data.

`kl_budget` has its own runs in `experiments.limit`, which also measures its KL.
"""

from collections.abc import Mapping

from experiments.command import Experiment, Shown, run
from experiments.comparison import with_column
from experiments.limit.sweep import SEED
from experiments.rows import Row
from jaxcl.reporting.tables import Rows, results_table

_PROTOCOL = {"tasks": 4, "validation_share": 0.2, "evaluate_on": "validation"}
_Q_RATES = (1.0, 4.0)
# One run cannot tell apart settings whose ACC differs by fewer points than this.
_TIE = 0.5
# Each method starts from its authors' setting, or from our default, and then protects less.
_SETTINGS: Mapping[str, list[dict[str, float]]] = {
    "gpm": [{"energy": energy} for energy in (0.97, 0.94, 0.9, 0.8)],
    **{
        method: [{option: value, "scaling_rate": rate} for value in values for rate in _Q_RATES]
        for method, option, values in (
            ("trgp", "energy", (0.97, 0.9)),
            ("cuber", "energy", (0.97, 0.9)),
            ("lmsp", "cut", (0.25, 0.5)),
        )
    },
}


def _row(method: str, settings: Mapping[str, float]) -> tuple[str, Row]:
    name = " ".join([method, *(f"{option}={value:g}" for option, value in settings.items())])
    # An option that can differ between layers is a tuple in a config.
    options = {option: value if option == "cut" else (value,) for option, value in settings.items()}
    return name, Row(method, settings=options, protocol=_PROTOCOL)


ROWS = dict(_row(method, settings) for method in _SETTINGS for settings in _SETTINGS[method])


def chosen(results: Rows) -> dict[str, str]:
    """Returns each method's row with the highest BWT, among those that tie for its highest ACC."""
    scores = {name: runs[0] for name, runs in results.items()}
    best = {}
    for method in {ROWS[name].method for name in results}:
        acc = {name: scores[name]["acc"] for name in results if ROWS[name].method == method}
        tied = [name for name in acc if acc[name] >= max(acc.values()) - _TIE]
        best[method] = max(tied, key=lambda name: scores[name]["bwt"])
    return best


def show(results: Rows) -> Shown:
    """Returns the validation scores of every setting, and marks the chosen ones."""
    table = results_table(results, ("ACC", "BWT"), title="Setting")
    best = chosen(results).values()
    marks = {name: "Yes" if name in best else None for name in results}
    return {"quick_tuning": with_column(table, "Chosen", marks)}


EXPERIMENT = Experiment(("cifar100_quick",), lambda benchmark: ROWS, show, seeds=(SEED,))

if __name__ == "__main__":
    run(EXPERIMENT)
