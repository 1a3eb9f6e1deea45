"""Runs the paper's method, its nearest baseline and `kl_budget` on a benchmark's small scale."""

from collections.abc import Mapping

from experiments.command import Experiment, Shown, run
from experiments.comparison import MAIN_COLUMNS
from experiments.rows import Row
from jaxcl.benchmarks.scores import LMSP_BENCHMARKS
from jaxcl.reporting.tables import Rows, results_table

BENCHMARKS = ("five_datasets", "mini_imagenet", "cifar100_20", "tiny_imagenet_25")


def rows(benchmark: str) -> Mapping[str, Row]:
    """Returns the three methods. 5-Datasets is run without SVHN, of which we have no copy."""
    pair = ("trgp", "lmsp") if benchmark in LMSP_BENCHMARKS else ("adam_nscl", "lrfr")
    protocol = {"without": "svhn"} if benchmark == "five_datasets" else {}
    return {method: Row(method, protocol=protocol) for method in (*pair, "kl_budget")}


def show(results: Rows) -> Shown:
    """Returns the table of scores and memory."""
    return {"small_benchmark": results_table(results, MAIN_COLUMNS)}


EXPERIMENT = Experiment(BENCHMARKS, rows, show, seeds=(0,))

if __name__ == "__main__":
    run(EXPERIMENT)
