"""Writes the report's sections as one HTML, CSV, LaTeX or Markdown document."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxcl.reporting.cells import Table, latex_text, markdown_text
from jaxcl.reporting.groups import Section
from jaxcl.reporting.tables import COLUMNS, metric_of, results_table


def _html(sections: Sequence[Section]) -> str:
    from jaxcl.reporting.page import report_page  # Matplotlib is slow to import.

    return report_page(sections)


def _csv(sections: Sequence[Section]) -> str:
    """Returns one table, in which each row names its section."""
    rows = [
        [section.title, section.note, metric_of(runs), name, *(f(runs) for f in COLUMNS.values())]
        for section in sections
        for name, runs in section.rows.items()
    ]
    return Table(["Benchmark", "Note", "Metric", "Method", *COLUMNS], rows).csv()


def _latex(sections: Sequence[Section]) -> str:
    tables = (
        f"\\begin{{table}}\n\\centering\n\\caption{{{latex_text(f'{s.title}: {s.note}')}}}\n"
        f"{results_table(s.rows).latex()}\\end{{table}}\n"
        for s in sections
    )
    return "\n".join(["% Needs \\usepackage{booktabs}.", *tables])


def _markdown(sections: Sequence[Section]) -> str:
    return "\n".join(
        f"## {markdown_text(s.title)}\n\n{markdown_text(s.note)}\n\n"
        f"{results_table(s.rows).markdown()}\n"
        for s in sections
    )


class Format(NamedTuple):
    """A format's file suffixes, of which the first is the default, and its writer."""

    suffixes: tuple[str, ...]
    write: Callable[[Sequence[Section]], str]


FORMATS = {
    "html": Format((".html", ".htm"), _html),
    "csv": Format((".csv",), _csv),
    "latex": Format((".tex",), _latex),
    "markdown": Format((".md",), _markdown),
}
