"""Defines the command line that the papers' experiments share."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from absl import app, flags, logging
from matplotlib.figure import Figure

from experiments.rows import Row, Runs
from jaxcl._utils.checks import check_choice
from jaxcl.benchmarks.protocols import SCALES
from jaxcl.cli.arguments import parse_seeds
from jaxcl.cli.jax_setup import caching_in, default_cache
from jaxcl.reporting.cells import Table
from jaxcl.reporting.figures import as_png
from jaxcl.reporting.tables import Rows

# {name: a table, a figure, or None if these runs give none}
Shown = Mapping[str, Table | Figure | None]


class Experiment(NamedTuple):
    """An experiment that reproduces one table or figure of a paper.

    Attributes:
        benchmarks: The benchmarks on which it can run. The first is the default.
        rows: Returns the rows to run on a given benchmark.
        show: Turns the rows' results into tables and figures.
        seeds: The default seeds.
    """

    benchmarks: Sequence[str]
    rows: Callable[[str], Mapping[str, Row]]
    show: Callable[[Rows], Shown]
    seeds: Sequence[int] = (0, 1, 2)


def save(shown: Shown, folder: Path) -> None:
    """Prints and writes each table as Markdown, CSV and LaTeX, and writes PNG and PDF figures."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, item in shown.items():
        if isinstance(item, Table):
            print(item.markdown(), end="\n\n")
            forms = {"md": item.markdown() + "\n", "csv": item.csv(), "tex": item.latex()}
            for suffix, text in forms.items():
                (folder / f"{name}.{suffix}").write_text(text, encoding="utf-8")
        elif item is not None:
            (folder / f"{name}.png").write_bytes(as_png(item))
            item.savefig(folder / f"{name}.pdf")
    print(f"Tables and figures: {folder}")


def run(experiment: Experiment) -> None:
    """Defines the flags, trains the runs that are missing, and shows the results."""
    benchmark = flags.DEFINE_enum(
        "benchmark", experiment.benchmarks[0], experiment.benchmarks, "The benchmark."
    )
    scale = flags.DEFINE_enum("scale", "full", SCALES, "The scale of the protocol.")
    seeds = flags.DEFINE_string(
        "seeds", ",".join(map(str, experiment.seeds)), "The seeds, as in 0,1."
    )
    names = flags.DEFINE_list("rows", None, "The names of the rows to run. The default is all.")
    train = flags.DEFINE_bool("train", True, "Whether to train missing runs, or leave them out.")
    data_dir = flags.DEFINE_string("data_dir", "data", "The folder with the data.")
    download = flags.DEFINE_bool("download", False, "Fetch missing data from its publisher.")
    workdir = flags.DEFINE_string("workdir", "runs", "The folder that holds the runs.")
    output = flags.DEFINE_string("output", "tables", "Files go to OUTPUT/BENCHMARK-SCALE.")

    def main(argv: Sequence[str]) -> None:
        if len(argv) > 1:
            raise app.UsageError(f"Unexpected argument {argv[1]!r}.")
        rows = experiment.rows(benchmark.value)
        try:
            for name in names.value or ():
                check_choice("row", name, rows)
            runs = Runs(
                benchmark=benchmark.value,
                scale=scale.value,
                seeds=parse_seeds(seeds.value),
                root=Path(workdir.value).expanduser(),
                data_dir=Path(data_dir.value).expanduser() if train.value else None,
                download=download.value,
            )
            with caching_in(default_cache() if train.value else None):
                results = runs.of({name: rows[name] for name in names.value or rows})
            if not results:
                raise ValueError(f"{runs.root} holds none of these runs.")
            folder = Path(output.value, f"{runs.benchmark}-{runs.scale}").expanduser()
            save(experiment.show(results), folder)
        except (ValueError, OSError, FloatingPointError) as error:
            raise app.UsageError(str(error)) from error

    flags.set_default(logging.VERBOSITY, logging.WARNING)  # Orbax describes every checkpoint.
    app.run(main)
