"""Builds the tables and figures for experiments that compare a few numbers between rows."""

from collections.abc import Mapping

from matplotlib.figure import Figure

from experiments.command import Shown
from jaxcl.benchmarks.published_scores import Score
from jaxcl.reporting.cells import Cell, Mean, Table
from jaxcl.reporting.figures import style_axes
from jaxcl.reporting.tables import Rows, results_table

MAIN_COLUMNS = ("Seeds", "ACC", "BWT", "Published", "Predict MB", "Learn MB")


def with_column(table: Table, title: str, cells: Mapping[str, Cell]) -> Table:
    """Adds a column from {a row's name: its cell}, unless that is empty."""
    rows = [[*row, cells.get(str(row[0]))] for row in table.rows]
    return Table([*table.header, title], rows).without_empty_columns()


def column_figure(table: Table, *columns: str) -> Figure:
    """Plots each row's mean and standard deviation, in one panel for each named column."""
    size = (2 + 3.5 * len(columns), 1 + 0.3 * len(table.rows))
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(1, len(columns), sharey=True, squeeze=False)[0]
    for axes, column in zip(panels, columns, strict=True):
        for name, cell in ((row[0], row[table.header.index(column)]) for row in table.rows):
            if isinstance(cell, Mean):
                axes.errorbar(cell.mean, [str(name)], xerr=cell.spread, fmt="oC0", capsize=3)
        axes.set_xlabel(column)
        style_axes(axes)
    panels[0].invert_yaxis()
    return figure


def ablation(name: str, results: Rows, more_columns: Mapping[str, Mapping[str, Cell]]) -> Shown:
    """Returns a table and a figure of ACC, BWT and memory for each setting."""
    columns = ("Seeds", "ACC", "BWT", "Predict MB", "Learn MB")
    table = results_table(results, columns, title="Setting")
    for title, cells in more_columns.items():
        table = with_column(table, title, cells)
    return {name: table, f"{name}_figure": column_figure(table, "ACC", "BWT")}


def beside_the_paper(
    results: Rows, scores: Mapping[str, Score]
) -> Mapping[str, Mapping[str, Cell]]:
    """Returns a column of an ablation's published scores, which exist only for Permuted MNIST."""
    if next(iter(results.values()))[0]["benchmark"] != "pmnist":
        return {}
    return {"The paper's, at full scale": {name: str(score) for name, score in scores.items()}}
