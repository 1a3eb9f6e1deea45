"""LMSP with each of its regimes switched off. The paper has no such experiment."""

from experiments.command import Experiment, Shown, run
from experiments.comparison import ablation
from experiments.rows import Row
from jaxcl.benchmarks.published_scores import LMSP_BENCHMARKS
from jaxcl.reporting.figures import regimes_figure
from jaxcl.reporting.tables import Rows

_SETTINGS: dict[str, dict[str, float]] = {
    "all": {},
    "without-1": {"top_k": 2**16, "projection_threshold": 0.0},  # Every old space is scaled.
    "without-2": {"correlation_threshold": -1.0},  # Every scaled space is released too.
    "without-3": {"correlation_threshold": 1.0},
    "only-1": {"top_k": 0},
}
ROWS = {name: Row("lmsp", "large", settings) for name, settings in _SETTINGS.items()}


def show(results: Rows) -> Shown:
    """Returns the ablation's table and figure, and a figure of how often each regime was chosen."""
    return {**ablation("lmsp_regimes", results, {}), "lmsp_regime_counts": regimes_figure(results)}


EXPERIMENT = Experiment((*LMSP_BENCHMARKS, "demo"), lambda benchmark: ROWS, show)

if __name__ == "__main__":
    run(EXPERIMENT)
