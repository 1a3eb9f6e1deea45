"""`jaxcl report`, on stored runs and on edited copies of them."""

import copy
import csv
import html.parser
import json
from pathlib import Path

import pytest

from jaxcl import cli, methods, runs, training
from jaxcl.reporting.cells import Mean, Table
from jaxcl.reporting.groups import find_results, sort_results
from jaxcl.reporting.tables import accuracy_matrix, results_table
from jaxcl.runs.results import read_results

STORED = Path(__file__).parents[2] / "experiments" / "results"
# In format 1, whose reader works out the scale and the data's size from what the tests edit.
GPM = json.loads(Path(__file__).with_name("gpm_format_1.json").read_text())
FORMAT_2 = Path(__file__).parents[1] / "stored" / "results_v2"
NAME = r"=<script>&|_$\frac{%#~^[*" + "\x1b"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(folder, *, options=(), protocol=(), **changes):
    run = copy.deepcopy(GPM) | changes
    run["config"]["method"].update(options)
    run["config"]["protocol"].update(protocol)
    Path(folder).mkdir(parents=True)
    Path(folder, "results.json").write_text(json.dumps(run))


def tables():
    sections = sort_results(find_results([Path()]))
    shown = [results_table(section.rows) for section in sections]
    return [{row[0]: dict(zip(t.header, row, strict=True)) for row in t.rows} for t in shown]


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


def test_the_page_stands_alone_and_has_every_figure(capsys):
    # Named in full: a run under another protocol would get a section and figures of its own.
    kinds = ("lmsp-21bdf981", "gpm-0aadb332", "sgp-0aadb332", "multitask-bc2192aa")
    folders = [str(STORED / f"pmnist-{kind}") for kind in kinds]
    assert cli.main(["report", *folders, "--output=out/page.html"]) == 0
    page, printed = Page("out/page.html"), capsys.readouterr().out
    images = [attributes for tag, attributes in page.tags if tag == "img"]
    assert len(images) == 5
    assert all(image["src"].startswith("data:image/png") for image in images)
    assert not {"script", "link"} & {tag for tag, _ in page.tags}
    for text in ("93.91 / -3", "97.48 / 0.16"):
        assert text in page.texts
        assert text in printed


def test_only_seeds_of_equal_settings_and_data_are_averaged():
    write("a", seed=0, acc=90.0)
    write("b", seed=1, acc=92.0, options={"samples": 300})  # The same as (300,).
    write("c", seed=2, acc=50.0, options={"samples": [10]})
    write("d", seed=3, acc=40.0, data_checksum="other")
    same_data, other_data = tables()
    assert same_data["gpm"]["ACC"] == Mean(91.0, pytest.approx(2**0.5))
    assert same_data["gpm (samples=10)"]["ACC"] == Mean(50.0)
    assert other_data["gpm"]["ACC"] == Mean(40.0)


def test_a_copy_of_a_run_counts_once():
    write("a")
    write("../elsewhere-of-" + Path.cwd().name)
    Path("link").symlink_to("../elsewhere-of-" + Path.cwd().name)
    with pytest.warns(UserWarning, match="repeats the run"):
        assert tables()[0]["gpm"]["Seeds"] == "1"


@pytest.mark.parametrize(
    "changes",
    [
        {"scale": "small"},
        {"scale": "custom", "protocol": {"epochs": 1}},
        {"protocol": {"epochs": 1}},  # A file from before results had a scale.
        {"protocol": {"evaluate_on": "validation"}},
        {"protocol": {"optimizer": "adam"}},
        {"data_source": "IDX; 10 images, not the official 60,000", "data_checksum": "few"},
    ],
)
def test_a_reduced_run_stands_apart_and_beside_no_published_figure(changes):
    write("full")
    write("reduced", **changes)
    published = [row.get("Published") for table in tables() for row in table.values()]
    assert sorted(published, key=str) == ["93.91 / -3", None]
    assert len(tables()) == 2


@pytest.mark.parametrize(
    ("source", "is_unofficial"),
    [
        ("MNIST IDX files", False),
        ("MNIST .npz file", False),
        (
            "MNIST IDX files (20 training and 10 test images, not the official 60,000 and 10,000)",
            True,
        ),
    ],
)
def test_format_1_is_read_as_format_2_whatever_the_datas_layout(source, is_unofficial):
    write("old", data_source=source, data_checksum="in another order")
    run = read_results(Path("old"))
    assert (run["format_version"], run["scale"], run["unofficial_size"]) == (
        2,
        "full",
        is_unofficial,
    )
    assert run["config"]["protocol"] == read_results(FORMAT_2)["config"]["protocol"]
    assert ("Published" in tables()[0]["gpm"]) is not is_unofficial


@pytest.mark.parametrize("is_unofficial", [True, False])
def test_format_2_is_judged_by_its_key_and_not_by_its_text(is_unofficial):
    stored = read_results(FORMAT_2)
    assert stored == json.loads((FORMAT_2 / "results.json").read_text())
    source = "MNIST" if is_unofficial else stored["data_source"]
    write("new", **stored | {"unofficial_size": is_unofficial, "data_source": source})
    assert ("Published" in tables()[0]["gpm"]) is not is_unofficial


def test_runs_of_both_formats_share_a_row():
    write("old", seed=0)
    write("new", **read_results(Path("old")) | {"seed": 1})
    assert {name: row["Seeds"] for name, row in tables()[0].items()} == {"gpm": "2"}


def test_names_from_users_stay_text(capsys):
    diagnostics = {"ranks": {NAME: 1}, "widths": {NAME: 2}, "regimes": {NAME: [1, 2, 3]}}
    write("a", method=NAME, benchmark=NAME, data_source=NAME, diagnostics=diagnostics)
    write("b", method=NAME, benchmark=NAME, data_source=NAME, options={"mine": NAME})
    assert cli.main(["report", "."]) == 0
    page = Page("report.html")
    assert f"{NAME}, custom scale" in page.texts
    assert "script" not in {tag for tag, _ in page.tags}
    assert "\x1b" not in capsys.readouterr().out


def test_so_they_do_in_csv_latex_and_markdown():
    table = Table(["Name", "BWT"], [[NAME, Mean(-1.5, 0.25)], ["a,b", None]])
    assert list(csv.reader(table.csv().splitlines())) == [
        ["Name", "BWT", "BWT (sd)"],
        [f"'{NAME[:-1]} ", "-1.5", "0.25"],
        ["a,b", "", ""],
    ]
    assert table.latex().splitlines()[4] == (
        r" =\textless{}script\textgreater{}\&\textbar{}\_\$\textbackslash{}frac\{\%\#"
        r"\textasciitilde{}\textasciicircum{}{[}{*} & -1.50 $\pm$ 0.25 \\"
    )
    assert r"=\<script>&\|_$\\frac" in table.markdown()


@pytest.mark.parametrize("form", [Table.markdown, Table.latex, Table.html, Table.csv])
def test_text_that_looks_like_a_number_is_not_reformatted(form):
    texts = ["007", "1e3", "1.50", "1,000"]
    written = form(Table(texts, [texts]))
    assert [written.count(text) for text in texts] == [2] * 4


def test_latex_has_booktabs_rules_and_declares_its_columns_even_without_rows():
    lines = Table([r"\hline", "ACC"], [["a", Mean(1.0)]]).latex().splitlines()
    assert [line for line in lines if "&" not in line] == [
        *(r"\begin{tabular}{lr}", r"\toprule", r"\midrule", r"\bottomrule", r"\end{tabular}")
    ]
    assert Table(["a", "b"], []).latex().startswith(r"\begin{tabular}{ll}")


def test_the_accuracy_matrix_is_a_lower_triangle():
    assert accuracy_matrix(GPM | {"scale": "small", "accuracy": [[100.0], [9.5, 80.0]]}) == (
        "gpm on pmnist (small scale): test accuracy (%) on each task\n"
        "                   1      2\n"
        "after task 1  100.00\n"
        "after task 2    9.50  80.00"
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "Name the folders"),
        (["good", "missing"], "no results.json in missing"),
        (["good", "cut"], "cut/results.json is incomplete"),
        (["good", "ragged"], "ragged/results.json is incomplete or damaged"),
        (["good", "newer"], "upgrade jaxcl"),
        (["good", "--output=good/results.json"], "must end in .html"),
        (["good", "--outptu=x.html"], "outptu"),
        (["good", "--format=csv", "--output=x.html"], "must end in .csv"),
        (["good", "--format=pdf"], "choose from html, csv, latex, markdown"),
    ],
)
def test_what_cannot_be_reported_is_named(arguments, cause, capsys):
    write("good")
    write("cut", bytes={})
    write("ragged", accuracy=[[1.0], [1.0]])
    write("newer", format_version=3)
    assert cli.main(["report", *arguments]) == 1
    assert cause in capsys.readouterr().err
    assert not Path("report.html").exists()


def test_rows_are_named_by_all_their_settings_and_published_protocols_come_first():
    write("full")
    for index in range(3):
        options = {"energy": [0.5, 0.6, 0.7], "energy_step": 0.125, "samples": [index]}
        write(f"small{index}", scale="small", protocol={"epochs": 1, "tasks": 5}, options=options)
    published, reduced = tables()
    assert list(published) == ["gpm"]
    assert list(reduced) == [
        f"gpm (energy=[0.5, 0.6, 0.7], energy_step=0.125, samples={index})" for index in range(3)
    ]


def test_an_own_network_shares_the_section_but_not_the_published_figure():
    write("ours")
    write("mine", network="mine:net", options={"energy": [0.97]})
    (table,) = tables()
    published = {name: row["Published"] for name, row in table.items()}
    assert published == {"gpm": "93.91 / -3", "gpm (network=mine:net)": None}


def save(folder, score, **about):
    outcome = training.Outcome({}, methods.MethodState(), [[score]], 1, {"total": 1}, metric="mse")
    schedule = training.Schedule(epochs=1, batch_size=1, learning_rate=0.1)
    about = {"name": "gpm", "benchmark": "pmnist", "seed": 0, **about}
    runs.save_results(folder, outcome, method=methods.finetune(), schedule=schedule, **about)


def test_a_run_from_python_is_named_only_by_what_it_was_given():
    save("a", 1.5e-5)
    assert list(tables()[0]) == ["gpm"]
    save("b", 0.25, options={"limit": float("inf")})
    scores = {name: str(row["mse"]) for name, row in tables()[0].items()}
    assert scores == {"gpm": "1.500e-05", "gpm (limit=Infinity)": "0.2500"}
    with pytest.raises(ValueError, match="'activations' holds a lambda"):
        save("c", 1.0, options={"activations": [lambda x: x]})


def test_csv_quotes_text_and_latex_makes_no_ligatures():
    assert Table(["a", "b"], [["007", Mean(1.5, 0.5)]]).csv().splitlines()[1] == '"007",1.5,0.5'
    assert r'a-{}-b \texttt{"} c-d' in Table(["a"], [['a--b " c-d']]).latex()
