"""Both papers' methods on CIFAR-100 at the small scale, and LRFR's claim about covariance rank.

    python -m experiments.cifar100_table --data_dir=DIR --figure=ranks.png

Finished runs in --workdir are not repeated, and need no data.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

from absl import app, flags

from experiments.rows import Row, define_flags, run_rows
from jaxcl.reporting.figures import save_rank_figure
from jaxcl.reporting.tables import Results, format_mean, format_megabytes, markdown_table

_ALEXNET, _RESNET = "cifar100_split", "cifar100_10"
ROWS = {
    **{name: (_ALEXNET, Row(name)) for name in ("finetune", "gpm", "trgp", "cuber", "lmsp")},
    "adam_nscl": (_RESNET, Row("adam_nscl")),
    # LRFR's network, norm layers and epochs, without its pruning.
    "control": (
        _RESNET,
        Row("adam_nscl", "tuned", {"norm_layers": "per_task", "stages": 2}, {"shortcut": "plain"}),
    ),
    "lrfr": (_RESNET, Row("lrfr")),
    "lrfr-columns": (_RESNET, Row("lrfr", "paper")),
}
# ACC and BWT of one run of the authors' PyTorch code at the same reduced protocol.
_AUTHORS = {"gpm": "62.22 / 0.88", "adam_nscl": "57.00 / -1.18", "lrfr": "68.72 / 0.40"}

_FLAGS = define_flags(ROWS, seeds=1)
_FIGURE = flags.DEFINE_string("figure", None, "Where to save the figure of ranks, if anywhere.")


def accuracy_table(table: Mapping[str, Sequence[Results]]) -> str:
    """Accuracy and stored bytes, beside what the authors' code scores."""
    lines = [
        [
            name,
            runs[0]["benchmark"],
            *(format_mean([run[metric] for run in runs]) for metric in ("acc", "bwt")),
            *(
                format_megabytes(fmean(run["bytes"][part] for run in runs))
                for part in ("predict", "learn")
            ),
            _AUTHORS.get(name, "-"),
        ]
        for name, runs in table.items()
    ]
    header = ["Row", "Benchmark", "ACC", "BWT", "Predict MB", "Learn MB", "Authors' code"]
    return markdown_table(header, lines)


def main(argv: Sequence[str]) -> None:
    """Runs what is missing, prints the table, and draws the first seed's ranks."""
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}.")
    table = run_rows(ROWS, _FLAGS, scale="small")
    print(accuracy_table(table))
    if _FIGURE.value:
        save_rank_figure({name: runs[0] for name, runs in table.items()}, Path(_FIGURE.value))


if __name__ == "__main__":
    app.run(main)
