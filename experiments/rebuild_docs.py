"""Rebuilds the docs' tables and figures from the stored results. It trains nothing.

    python -m experiments.rebuild_docs

A table stands between comments such as `<!-- speed/steps -->` and `<!-- end -->`, in the manual or
in experiments/results/README.md.
"""

import functools
import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from absl import app
from matplotlib.figure import Figure

from experiments import (
    lmsp_accuracy,
    lmsp_full_size,
    lmsp_kernels,
    lmsp_rank_anchors,
    lmsp_regimes,
    lmsp_transfer,
    lrfr_accuracy,
    lrfr_curves,
    lrfr_many_tasks,
    lrfr_pruning,
    lrfr_shared_norms,
    lrfr_sparsity,
    merging,
    merging_many_tasks,
    small_benchmarks,
    tuning,
)
from experiments.classifier.show import shown as classifier_tables
from experiments.comparison import MAIN_COLUMNS
from experiments.dinov2.comparison import compare
from experiments.dinov2.runs import get_results
from experiments.language import show as language
from experiments.limit import show as limit
from experiments.rows import Runs
from experiments.speed import show as speed
from jaxcl.reporting.cells import Table
from jaxcl.reporting.figures import memory_figure
from jaxcl.reporting.groups import find_results, sort_results
from jaxcl.reporting.tables import Rows, results_table

ROOT = Path(__file__).parents[1]
_STORED = ROOT / "experiments" / "results"
PAGES = (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), _STORED / "README.md")
_BLOCK = re.compile(r"<!-- (\S+/\S+) -->\n(?:(?!<!--).)*(<!-- end -->)?", re.S)

# (benchmark, scale, modules)
_SOURCES = (
    ("pmnist", "full", (lmsp_accuracy, lmsp_transfer, tuning)),
    ("pmnist", "small", (lmsp_rank_anchors, lmsp_kernels, lmsp_regimes, lrfr_pruning)),
    ("cifar100_quick", "full", (lmsp_accuracy, tuning, merging, lrfr_shared_norms)),
    ("cifar100_split", "full", (lmsp_full_size,)),
    ("cifar100_10", "small", (lrfr_accuracy, lrfr_curves)),
    ("cifar100_20", "small", (lrfr_many_tasks, lrfr_sparsity, merging, merging_many_tasks)),
    *((benchmark, "small", (small_benchmarks,)) for benchmark in small_benchmarks.BENCHMARKS),
)
_HEADLINE = ("finetune", "ewc", "er", "gpm", "kl_budget", "trgp", "lmsp", "separate")
_QUICK_HEADLINE = ("finetune", "gpm", "kl_budget", "lmsp", "trgp")
# {name: its file in docs/figures}
_FIGURES = {
    "headline/figure": "memory.png",
    "cifar100_10-small/lrfr_ranks": "ranks.png",
    "cifar100_10-small/lrfr_curves": "curves.png",
    "speed/figure": "bases.png",
    "speed/whole_figure": "time.png",
}


def _accuracy_runs(benchmark: str) -> Rows:
    runs = Runs(benchmark=benchmark, scale="full", seeds=(0, 1, 2), root=_STORED)
    return runs.of(lmsp_accuracy.rows(benchmark))


def _main_comparisons() -> Iterator[tuple[str, Table | Figure]]:
    """Yields the two full benchmarks' tables, which also show what the task id contributes."""

    def table(results: Rows, names: Sequence[str], columns: Sequence[str]) -> Table:
        return results_table({name: results[name] for name in names}, columns)

    digits, quick = _accuracy_runs("pmnist"), _accuracy_runs("cifar100_quick")
    variants = [name for name in digits if "-" in name and name != "lmsp-paper"]
    methods = [name for name in digits if name not in variants]
    yield "pmnist-full/lmsp_accuracy", table(digits, methods, ("Task id", *MAIN_COLUMNS))
    yield "pmnist-full/variants", table(digits, variants, MAIN_COLUMNS)
    columns = ("Seeds", "ACC", "BWT", "ACC without id", "Predict MB", "Learn MB")
    yield "cifar100_quick-full/lmsp_accuracy", results_table(quick, columns)

    yield "headline/pmnist", table(digits, _HEADLINE, ("Task id", "Seeds", "ACC", "Published"))
    yield "headline/cifar100", table(quick, _QUICK_HEADLINE, ("Seeds", "ACC", "ACC without id"))
    plotted = {name: digits[name] for name in digits if name != "finetune" and "-" not in name}
    yield "headline/figure", memory_figure(plotted)


def _everything() -> Iterator[tuple[str, Table | Figure | str | None]]:
    """Yields each table and figure by name. A later one replaces an earlier one of its name."""
    for benchmark, scale, modules in _SOURCES:
        for module in modules:
            experiment = module.EXPERIMENT
            runs = Runs(benchmark=benchmark, scale=scale, seeds=experiment.seeds, root=_STORED)
            results = runs.of(experiment.rows(benchmark))
            missing = {module.__name__.rpartition(".")[2]: "No run is stored."}
            for name, item in (experiment.show(results) if results else missing).items():
                yield f"{benchmark}-{scale}/{name}", item
    yield from _main_comparisons()

    for benchmark in ("split_mnist", "own_domains"):
        (section,) = sort_results(find_results(sorted(_STORED.glob(f"{benchmark}-*"))))
        yield f"{benchmark}/table", results_table(section.rows, MAIN_COLUMNS)

    yield from limit.shown(_STORED).items()

    parts = json.loads((_STORED / "speed.json").read_text(encoding="utf-8"))
    for name, show in speed.TABLES.items():
        yield f"speed/{name}", show(parts[name]["measured"])
    yield "speed/figure", speed.bases_figure(parts["bases"]["measured"])
    yield "speed/whole_figure", speed.whole_figure(parts["whole"]["measured"])
    yield from language.everything_in(_STORED / "language")

    yield from classifier_tables(_STORED / "classifier").items()

    stored = functools.partial(get_results, data_dir=_STORED, workdir=_STORED / "dinov2")
    names = ("dinov2/accuracy", "dinov2/ranks", "dinov2/tuning")
    yield from zip(names, compare(stored, seeds=[0]), strict=True)


def _plotted(figure: Figure) -> str:
    """Returns each panel's labels and its lines' points as JSON, whatever their style is."""
    return json.dumps(
        [
            {
                "titles": [axes.get_title(), axes.get_xlabel(), axes.get_ylabel()],
                "legend": axes.get_legend_handles_labels()[1],
                "lines": [[f"{x:.6g}" for x in np.ravel(line.get_xydata())] for line in axes.lines],
            }
            for axes in figure.axes
        ]
    )


def _png(figure: Figure) -> bytes:
    """Returns a PNG file that also says what it plots, so that a test can tell if it is current."""
    figure.savefig(file := io.BytesIO(), dpi=120, metadata={"Description": _plotted(figure)})
    return file.getvalue()


@functools.cache
def shown() -> Mapping[str, Table | Figure | str | None]:
    """Returns every table and figure by name."""
    return dict(_everything())


def rebuilt_files() -> Mapping[Path, bytes]:
    """The content that each page and figure should have."""
    items = shown()

    def block(match: re.Match[str]) -> str:
        if not match[2]:
            raise ValueError(f"The table {match[1]} has no <!-- end --> after it.")
        item = items[match[1]]
        text = item.markdown() if isinstance(item, Table) else item
        return f"<!-- {match[1]} -->\n{text}\n\n<!-- end -->"

    files = {page: _BLOCK.sub(block, page.read_text(encoding="utf-8")).encode() for page in PAGES}
    for name, file in _FIGURES.items():
        figure = items[name]
        assert isinstance(figure, Figure)
        files[ROOT / "docs" / "figures" / file] = _png(figure)
    return files


def main(argv: Sequence[str]) -> None:
    """Writes the files that have changed."""
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}.")
    for path, content in rebuilt_files().items():
        if not path.exists() or path.read_bytes() != content:
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(content)
            print(f"Wrote {path.relative_to(ROOT)}")


if __name__ == "__main__":
    app.run(main)
