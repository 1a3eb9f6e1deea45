"""Builds the report as one self-contained HTML page, with no scripts or external files."""

import base64
import html
from collections.abc import Iterator, Sequence

import jaxcl
from jaxcl.reporting import figures
from jaxcl.reporting.groups import Section
from jaxcl.reporting.tables import metric_of, results_table

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>jaxcl report</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2330; background: white;
       max-width: 72rem; margin: 2rem auto; padding: 0 1rem; }
h2 { margin-top: 3rem; border-bottom: 2px solid #1f77b4; }
h3 { margin: 2rem 0 0; }
p { color: #4a5568; margin: 0.4rem 0 0.8rem; }
div { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: 0.9rem; }
th, td { padding: 0.25rem 0.55rem; text-align: right; white-space: nowrap; }
th:first-child, td:first-child { text-align: left; white-space: normal; min-width: 9rem; }
th { border-bottom: 1px solid #1c2330; white-space: normal; vertical-align: bottom; }
tbody tr:nth-child(odd) { background: #f2f5f9; }
img { max-width: 100%; }
</style>
<h1>jaxcl report</h1>
<p>ACC is the mean accuracy after the last task, and BWT the mean change in a task's accuracy since
it was learnt, both in percent. Values are means over seeds, ± the sample standard deviation.
"Published" is the ACC / BWT of the LMSP paper or of LRFR's slides. "Task id" says whether each test
example's task was known, and "ACC without id" is the ACC when all tasks' classes compete instead.
"Predict" is the memory needed beside the model to predict on all tasks, and "Learn" the further
memory needed to keep learning.
Seconds are comparable only between runs on the same idle machine.</p>"""

_FIGURES = (
    (figures.accuracy_figure, "Accuracy over tasks", "As more tasks are learnt."),
    (figures.memory_figure, "Accuracy against memory", "Up and to the left is better."),
    (figures.matrices_figure, "Accuracy matrices", "A column that darkens is being forgotten."),
    (
        figures.capacity_figure,
        "Capacity used",
        "The share (%) of each layer's input dimensions that is protected at the end, or of its "
        "units that HAT has used. SGP only damps most of its share.",
    ),
    (
        figures.regimes_figure,
        "Regimes",
        "How often an old task's subspace was protected, scaled or released, with counts per run.",
    ),
    (figures.rank_figure, "Covariance rank and null space", "For the first seed."),
)


def _section(number: int, section: Section) -> Iterator[str]:
    yield f'<h2 id="section{number}">{html.escape(section.title)}</h2>'
    yield f"<p>{html.escape(section.note)}</p><div>{results_table(section.rows).html()}</div>"
    is_accuracy = all(metric_of(runs) == "accuracy" for runs in section.rows.values())
    for draw, title, caption in _FIGURES:
        if (figure := draw(section.rows)) is not None:
            source = f"data:image/png;base64,{base64.b64encode(figures.as_png(figure)).decode()}"
            size = round(96 * figure.get_figwidth())
            if not is_accuracy:  # The captions take higher to be better.
                title, caption = title.replace("Accuracy", "Score"), ""
            yield f'<h3>{title}</h3><p>{caption}</p><img alt="{title}" width={size} src="{source}">'


def report_page(sections: Sequence[Section]) -> str:
    """Returns the HTML of the report, with a table and figures for each section."""
    links = (
        f'<li><a href="#section{number}">{html.escape(section.title)}</a></li>'
        for number, section in enumerate(sections)
    )
    parts = [_HEAD, f"<ul>{''.join(links)}</ul>" if len(sections) > 1 else ""]
    for number, section in enumerate(sections):
        parts += _section(number, section)
    return "\n".join([*parts, f"<p>Made by jaxcl {jaxcl.__version__}.</p></html>\n"])
