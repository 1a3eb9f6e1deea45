"""The LMSP paper's Figure 2: the kernel that weighs the entries around an anchor."""

from experiments.command import Experiment, Shown, run
from experiments.comparison import ablation, beside_the_paper
from experiments.published import ABLATIONS
from experiments.rows import Row
from jaxcl.benchmarks.published_scores import LMSP_BENCHMARKS
from jaxcl.reporting.tables import Rows

# A compact kernel ends at its bandwidth, and most vectors are about a right angle apart.
_COMPACT = {"bandwidth": 1.6}
ROWS = {
    str(kernel): Row(
        "lmsp", "large", {"kernel": kernel, **({} if kernel == "gaussian" else _COMPACT)}
    )
    for kernel in ABLATIONS["kernel"]
}


def show(results: Rows) -> Shown:
    """Returns a table and a figure that compare the kernels."""
    published = {str(kernel): score for kernel, score in ABLATIONS["kernel"].items()}
    return ablation("lmsp_kernels", results, beside_the_paper(results, published))


EXPERIMENT = Experiment((*LMSP_BENCHMARKS, "demo"), lambda benchmark: ROWS, show)

if __name__ == "__main__":
    run(EXPERIMENT)
