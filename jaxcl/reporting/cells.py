"""Writes a table of text and means as Markdown, CSV, LaTeX or HTML, with all text escaped."""

import csv
import io
import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tabulate import tabulate

# The rules of tabulate leave out "[", "*" and "|", so its raw LaTeX format is used with these.
_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # They would extend a row's end.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r'\texttt{"}',
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
    "×": r"$\times$",
}


class Mean(NamedTuple):
    """A mean over seeds, which is printed with its sample standard deviation if it has one."""

    mean: float
    spread: float | None = None
    digits: int = 2
    shows_small: bool = False  # Whether a value below 0.01 is written with an exponent.

    def __str__(self) -> str:
        return " ± ".join(
            f"{value:.3e}"
            if self.shows_small and 0 < abs(value) < 0.01
            else f"{value:z.{self.digits}f}"
            for value in (self.mean, self.spread)
            if value is not None
        )


Cell = str | Mean | None


def mean_of(values: Iterable[float | None], *, digits: int = 2, spread: bool = True) -> Mean | None:
    """Returns the mean of the values that are not None, or None if there are no such values."""
    if not (known := [value for value in values if value is not None]):
        return None
    deviation = statistics.stdev(known) if spread and len(known) > 1 else None
    return Mean(statistics.fmean(known), deviation, digits)


def printable(cell: Cell) -> str:
    """Returns a cell as one line of text, with control characters replaced by spaces."""
    return "-" if cell is None else "".join(c if c.isprintable() else " " for c in str(cell))


def markdown_text(cell: Cell) -> str:
    """Returns a cell as Markdown that shows it literally."""
    # An underscore within a word marks nothing, and neither does an ampersand that is no entity.
    marks = r"[\\|<\[`*~]|&(?=#?\w+;)|(?<![^\W_])_(?=\w)|\$(?=.*\$)"
    return re.sub(marks, r"\\\g<0>", printable(cell))


def latex_text(cell: Cell) -> str:
    """Returns a cell as LaTeX that shows it literally."""
    text = printable(cell).translate(str.maketrans(_LATEX))
    return re.sub(r"([-',])(?=\1)", r"\1{}", text)  # Such a pair would become a ligature.


def spreadsheet_text(text: str) -> str:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{text}" if re.match(r"\s*[=+@-]", text) else text


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Returns a Markdown table of cells that are Markdown already, and so are not escaped."""
    return tabulate(rows, header, tablefmt="github", disable_numparse=True)


class Table(NamedTuple):
    """A table with a header, and rows that each have one cell for every column."""

    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]

    def _texts(self, write: Callable[[Cell], str]) -> list[list[str]]:
        return [list(map(write, row)) for row in (self.header, *self.rows)]

    def _has_numbers(self) -> list[bool]:
        columns = range(len(self.header))
        return [any(isinstance(row[i], Mean) for row in self.rows) for i in columns]

    def without_empty_columns(self) -> "Table":
        """Returns the table without the columns whose cells are all None."""
        kept = [i for i in range(len(self.header)) if any(row[i] is not None for row in self.rows)]
        return Table([self.header[i] for i in kept], [[row[i] for i in kept] for row in self.rows])

    def markdown(self) -> str:
        """Returns a Markdown table, padded so that its columns also line up in a terminal."""
        header, *rows = self._texts(markdown_text)
        return markdown_table(header, rows)

    def csv(self) -> str:
        """Returns CSV, with two columns for a `Mean`. Text is quoted, and is never a formula."""

        def fields(cell: Cell, has_numbers: bool) -> list[str | float]:
            if isinstance(cell, Mean):
                return ["" if value is None else float(f"{value:.6g}") for value in cell[:2]]
            text = "" if cell is None else printable(cell)
            return [spreadsheet_text(text), *[""] * has_numbers]

        kinds, file = self._has_numbers(), io.StringIO()
        names = (
            [name, f"{name} (sd)"][: 1 + kind]
            for name, kind in zip(self.header, kinds, strict=True)
        )
        writer = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(fields(name, False)[0] for pair in names for name in pair)
        writer.writerows([f for pair in map(fields, row, kinds) for f in pair] for row in self.rows)
        return file.getvalue()

    def latex(self) -> str:
        """Returns a LaTeX `tabular`, which needs the booktabs package."""
        header, *rows = self._texts(latex_text)
        align = ["right" if has_numbers else "left" for has_numbers in self._has_numbers()]
        rows = rows or [[""] * len(header)]  # Without a row, tabulate would declare no columns.
        text = tabulate(rows, header, tablefmt="latex_raw", disable_numparse=True, colalign=align)
        for rule in (r"\toprule", r"\midrule", r"\bottomrule"):
            text = text.replace(r"\hline", rule, 1)
        return text + "\n"

    def html(self) -> str:
        """Returns an HTML table element, with all text escaped."""
        header, *rows = self._texts(printable)
        return tabulate(rows, header, tablefmt="html", disable_numparse=True, stralign=None)
