import csv
import io
import shlex
from pathlib import Path

import pytest

from jaxcl import cli
from tests.classifier.common import REQUESTS, write_photos, write_table


@pytest.fixture
def jaxcl(capsys):
    def run(line, *, status=0):
        assert cli.main(shlex.split(line)) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return run


def rows(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_a_classifier_of_photos_grows_predicts_and_is_scored(jaxcl):
    write_photos("week1", ["red", "blue"]), write_photos("week2", ["red", "green"], seed=1)
    assert "Added 12 examples of 2 new classes: blue (6), red (6)" in jaxcl("learn shop week1")
    printed = jaxcl("learn shop week2 week1")
    for line in (
        "Added 6 examples of 1 new class: green (6)",
        "Added 6 examples of 1 old class: red (6)",
        "Skipped 12 examples",
        "Estimated accuracy on examples like these: 100.0% (likely 71% to 100%), as a mean",
        "shop has 3 classes from 24 examples. It reads images at 12 pixels, through facebook/",
    ):
        assert line in printed

    write_photos("test", seed=2)
    jaxcl("predict shop test --output=labels.csv")
    labels = rows(Path("labels.csv").read_text())
    assert list(labels[0]) == ["file", "index", "label", "probability"]
    assert [row["label"] for row in labels] == [Path(row["file"]).parent.name for row in labels]
    Path("test/red/0.png").rename("test/blue/red.png")
    printed = jaxcl("evaluate shop test")
    assert "Accuracy: 94.44% of 18 examples" in printed
    assert ["blue", "7", "85.7%"] in map(str.split, printed.splitlines())
    assert printed.split()[-3:] == ["blue", "red", "1"]


def test_a_classifier_of_text_remembers_its_columns_and_is_edited(jaxcl):
    write_table("jan.csv", [(*row, "x") for row in REQUESTS], ("query", "topic", "note"))
    write_table("feb.csv", [("=1+1", "a b c")], ("topic", "query"))
    jaxcl("learn intents jan.csv --text_column=query --label_column=topic")
    jaxcl("learn intents feb.csv")
    labels = rows(jaxcl("predict intents jan.csv --text='a b c'"))
    assert [(row["index"], row["label"]) for row in labels] == [
        ("0", "'=1+1"),
        *((str(index), label) for index, (_, label) in enumerate(REQUESTS)),
    ]
    assert "3 classes" in jaxcl("merge copy intents")
    assert "2 classes" in jaxcl("remove copy =1+1")
    jaxcl("rename copy dogs hounds")
    assert jaxcl("classes copy").split()[-4:] == ["cats", "2", "hounds", "2"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("learn shop", "learn MODEL DATA..."),
        ("learn new absent", "no file or folder 'absent'"),
        ("learn new photos --backbone=some/model", "hf download some/model"),
        ("learn new photos --backbone=sentence-transformers/all-MiniLM-L6-v2", "holds images"),
        ("predict shop --text=hello", "--text is for a model of text"),
        ("predict shop photos --task=1", "--task is for a run"),
        ("evaluate photos photos", "holds no classifier"),
        ("rename shop red", "rename MODEL OLD NEW"),
    ],
)
def test_a_mistake_is_one_line_and_makes_no_model(jaxcl, line, message):
    jaxcl(f"learn shop {write_photos('photos')}")
    assert message in jaxcl(line, status=1)
    assert not Path("new").exists()
