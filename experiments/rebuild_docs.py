"""Rebuilds the docs' tables and figures from the stored results. It trains nothing.

    python -m experiments.rebuild_docs

A table stands between comments such as `<!-- pmnist-full/lmsp_accuracy -->` and `<!-- end -->`.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from absl import app
from matplotlib.figure import Figure

from experiments import (
    lmsp_accuracy,
    lmsp_kernels,
    lmsp_rank_anchors,
    lmsp_regimes,
    lmsp_transfer,
    lrfr_accuracy,
    lrfr_curves,
    lrfr_many_tasks,
    lrfr_pruning,
    lrfr_sparsity,
    quick_tuning,
    small_benchmarks,
)
from experiments.comparison import MAIN_COLUMNS
from experiments.language import show as language
from experiments.limit import show as limit
from experiments.rows import Runs
from experiments.speed import show as speed
from jaxcl.reporting.cells import Table
from jaxcl.reporting.figures import as_png, memory_figure
from jaxcl.reporting.groups import find_results, sort_results
from jaxcl.reporting.tables import results_table

ROOT = Path(__file__).parents[1]
_STORED = ROOT / "experiments" / "results"
_BLOCK = re.compile(r"<!-- (\S+/\S+) -->\n(?:(?!<!--).)*(<!-- end -->)?", re.S)

# (benchmark, scale, modules)
_SOURCES = (
    ("pmnist", "full", (lmsp_accuracy, lmsp_transfer)),
    ("pmnist", "small", (lmsp_rank_anchors, lmsp_kernels, lmsp_regimes, lrfr_pruning)),
    ("cifar100_quick", "full", (lmsp_accuracy, quick_tuning)),
    ("cifar100_split", "small", (lmsp_accuracy,)),
    ("cifar100_10", "small", (lrfr_accuracy, lrfr_curves)),
    ("cifar100_20", "small", (lrfr_many_tasks, lrfr_sparsity)),
    *((benchmark, "small", (small_benchmarks,)) for benchmark in small_benchmarks.BENCHMARKS),
)
_HEADLINE = ("finetune", "ewc", "er", "gpm", "kl_budget", "trgp", "lmsp", "separate")
# {name: its file in docs/figures}
_FIGURES = {
    "headline/figure": "memory.png",
    "cifar100_10-small/lrfr_ranks": "ranks.png",
    "cifar100_10-small/lrfr_curves": "curves.png",
    "speed/figure": "bases.png",
    "limit/figure": "limit.png",
    "distilgpt2/figure": "language.png",
}


def _everything() -> Iterator[tuple[str, Table | Figure | str | None]]:
    for benchmark, scale, modules in _SOURCES:
        for experiment in (module.EXPERIMENT for module in modules):
            runs = Runs(benchmark=benchmark, scale=scale, seeds=experiment.seeds, root=_STORED)
            if results := runs.of(experiment.rows(benchmark)):
                for name, item in experiment.show(results).items():
                    yield f"{benchmark}-{scale}/{name}", item

    runs = Runs(benchmark="pmnist", scale="full", seeds=(0, 1, 2), root=_STORED)
    results = runs.of(lmsp_accuracy.rows("pmnist"))
    yield "headline/table", results_table({name: results[name] for name in _HEADLINE}, MAIN_COLUMNS)
    plotted = {name: results[name] for name in results if name != "finetune" and "-" not in name}
    yield "headline/figure", memory_figure(plotted)

    for benchmark in ("split_mnist", "own_domains"):
        (section,) = sort_results(find_results(sorted(_STORED.glob(f"{benchmark}-*"))))
        yield f"{benchmark}/table", results_table(section.rows, MAIN_COLUMNS)

    yield from limit.shown(_STORED).items()

    parts = json.loads((_STORED / "speed.json").read_text(encoding="utf-8"))
    for name, show in speed.TABLES.items():
        yield f"speed/{name}", show(parts[name]["measured"])
    yield "speed/figure", speed.bases_figure(parts["bases"]["measured"])
    yield from language.everything_in(_STORED / "language")


def rebuilt_files() -> Mapping[Path, bytes]:
    """The content that each page and figure should have."""
    items = dict(_everything())

    def block(match: re.Match[str]) -> str:
        if not match[2]:
            raise ValueError(f"The table {match[1]} has no <!-- end --> after it.")
        item = items[match[1]]
        text = item.markdown() if isinstance(item, Table) else item
        return f"<!-- {match[1]} -->\n{text}\n\n<!-- end -->"

    pages = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    files = {page: _BLOCK.sub(block, page.read_text(encoding="utf-8")).encode() for page in pages}
    for name, file in _FIGURES.items():
        figure = items[name]
        assert isinstance(figure, Figure)
        files[ROOT / "docs" / "figures" / file] = as_png(figure)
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
