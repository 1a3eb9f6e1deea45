"""A table of text and numbers, and its forms. Text stays text in each of them."""

import csv
import html
import io
import re
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxcl._utils.markdown import markdown_table

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # They would extend a row's end.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
}


class Mean(NamedTuple):
    """A figure over seeds. It shows the sample standard deviation if it has one."""

    mean: float
    spread: float | None = None
    digits: int = 2

    def __str__(self) -> str:
        spread = "" if self.spread is None else f" ± {self.spread:.{self.digits}f}"
        return f"{self.mean:z.{self.digits}f}{spread}"


Cell = str | Mean | None


def mean_of(values: Iterable[float | None], *, digits: int = 2, spread: bool = True) -> Mean | None:
    """The mean of the values that are known, if any is."""
    if not (known := [value for value in values if value is not None]):
        return None
    deviation = statistics.stdev(known) if spread and len(known) > 1 else None
    return Mean(statistics.fmean(known), deviation, digits)


def printable(cell: Cell) -> str:
    """One line, with nothing that a terminal would act on."""
    return "-" if cell is None else "".join(c if c.isprintable() else " " for c in str(cell))


class Table(NamedTuple):
    """A header, and rows of its length."""

    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]

    def _lines(self) -> list[list[str]]:
        return [list(map(printable, row)) for row in (self.header, *self.rows)]

    def _has_numbers(self) -> list[bool]:
        columns = range(len(self.header))
        return [any(isinstance(row[i], Mean) for row in self.rows) for i in columns]

    def without_empty_columns(self) -> "Table":
        """Drops the columns in which nothing is known."""
        kept = [i for i in range(len(self.header)) if any(row[i] is not None for row in self.rows)]
        return Table([self.header[i] for i in kept], [[row[i] for i in kept] for row in self.rows])

    def markdown(self) -> str:
        """It also lines up in a terminal."""
        header, *rows = (
            [re.sub(r"[\\|<\[`*]", r"\\\g<0>", t) for t in row] for row in self._lines()
        )
        return markdown_table(header, rows)

    def csv(self) -> str:
        """A mean and its spread get a column each, and no text reads as a formula."""

        def fields(cell: Cell, has_numbers: bool) -> list[str]:
            if isinstance(cell, Mean):
                return ["" if value is None else f"{value:.6g}" for value in cell[:2]]
            text = "" if cell is None else printable(cell)
            return [f"'{text}" if re.match(r"\s*[=+@-]", text) else text] + [""] * has_numbers

        kinds, file = self._has_numbers(), io.StringIO()
        names = (
            [name, f"{name} (sd)"][: 1 + kind]
            for name, kind in zip(self.header, kinds, strict=True)
        )
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(fields(name, False)[0] for pair in names for name in pair)
        writer.writerows([f for pair in map(fields, row, kinds) for f in pair] for row in self.rows)
        return file.getvalue()

    def latex(self) -> str:
        """A tabular, which needs the booktabs package."""
        header, *rows = (
            " & ".join(text.translate(str.maketrans(_LATEX)) for text in row) + r" \\"
            for row in self._lines()
        )
        columns = "".join("r" if kind else "l" for kind in self._has_numbers())
        body = [r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
        return "\n".join([rf"\begin{{tabular}}{{{columns}}}", *body, r"\end{tabular}", ""])

    def html(self) -> str:
        """A table element."""
        header, *rows = ([html.escape(text) for text in row] for row in self._lines())
        lines = [[f"<th>{text}</th>" for text in header]]
        lines += [[f"<td>{text}</td>" for text in row] for row in rows]
        return "<table>{}</table>".format("".join(f"<tr>{''.join(line)}</tr>" for line in lines))
