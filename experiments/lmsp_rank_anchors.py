"""The LMSP paper's Figure 1: the rank of the local models, and their number."""

from experiments.command import Experiment, Shown, run
from experiments.comparison import ablation, beside_the_paper
from experiments.published import ABLATIONS
from experiments.rows import Row
from jaxcl.benchmarks.published_scores import LMSP_BENCHMARKS
from jaxcl.reporting.tables import Rows

_PUBLISHED = {
    (option, value): score
    for option in ("rank", "anchors")
    for value, score in ABLATIONS[option].items()
}
ROWS = {f"{option}={value}": Row("lmsp", "large", {option: value}) for option, value in _PUBLISHED}


def show(results: Rows) -> Shown:
    """Returns a table and a figure that compare the ranks and the numbers of anchors."""
    published = dict(zip(ROWS, _PUBLISHED.values(), strict=True))
    return ablation("lmsp_rank_anchors", results, beside_the_paper(results, published))


EXPERIMENT = Experiment((*LMSP_BENCHMARKS, "demo"), lambda benchmark: ROWS, show)

if __name__ == "__main__":
    run(EXPERIMENT)
