"""A table as people keep it gives the clean result, or a message that names the cause."""

import gzip
from pathlib import Path

import pytest

from jaxcl._data.streams.examples import Columns
from jaxcl._data.streams.opening import open_stream
from jaxcl.errors import DataWarning, InputError

CLEAN = [("Hi, you", "greet"), ('Say "bye"\nnow', "leave")]
ROWS = '"Hi, you"{0}greet\n"Say ""bye""\nnow"{0}leave\n'
CSV = "text,label\n" + ROWS.format(",")
JSONL = '{"text": "Hi, you", "label": "greet"}\n\n{"label": "leave", "text": "Say \\"bye\\"\\nnow"}'


def read(name, content, *, has_labels=True, **given):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    stream = open_stream(name, has_labels=has_labels, given=Columns(**given), earlier=Columns())
    return list(stream.read())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.csv", CSV),
        ("semicolons.csv", "text;label\n" + ROWS.format(";")),
        ("tabs.tsv", "text\tlabel\n" + ROWS.format("\t")),
        ("spaces.csv", " Text , LABEL\n" + ROWS.format(", ")),
        ("windows.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("title.csv", "Requests of May,\n,\n" + CSV + ",\n\n"),
        ("named title.csv", "Intent,\n" + CSV),
        ("wrapped.csv", '"the\nrequest",label\n' + ROWS.format(",")),
        ("hint.csv", "sep=;\ntext;label\n" + ROWS.format(";")),
        ("joined.csv", CSV.replace("greet\n", "greet\n\ufefftext,label\n")),
        ("empty columns.csv", CSV.replace("label\n", "label,,\n").replace("greet", "greet,,")),
        ("other names.csv", "request,intent\n" + ROWS.format(",")),
        ("packed.csv.gz", gzip.compress(CSV.encode(), mtime=0)),
        ("lines.jsonl", "\ufeff" + JSONL),
    ],
    ids=lambda value: value if "." in str(value)[-7:] else "",
)
def test_each_form_gives_the_same_examples(name, content):
    examples = read(name, content)
    assert [(example.value, example.label) for example in examples] == CLEAN
    assert [example.row for example in examples] == [0, 1]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "it is empty"),
        ("a.csv", "text,label\n", "no example"),
        ("a.csv", CSV.encode("utf-16"), "not UTF-8"),
        ("a.csv", "text,kind\nhi,a", "'text', 'kind'.* Name the column with --label_column"),
        ("a.csv", CSV + "one, two,a", "line 5 has 3 cells"),
        ("a.csv", CSV + '"open,a\nb,c', "line 5 is not valid"),
        ("a.csv", CSV + "hello,", "line 5, the label is missing"),
        ("a.csv", "text,text,label\na,b,c", "'text' twice"),
        ("a.csv", "text,class,intent\na,b,c", "could be in any"),
        ("a.csv", "x;label\n1,5;a", "line 2, '1,5' in the column 'x'.* decimal point"),
        ("a.csv", "x,y,label\n1,2,a\n1,,a", "line 3, the column 'y' is empty"),
        ("a.csv", "x,y,label\n1,nan,a", "line 2, it holds nan"),
        ("a.csv", "file,label\ncat.jpg,a", "lists image files"),
        ("a.tsv", 'text\tlabel\n"good\ta\n6 feet 2"\tb', "line 2 .*a double quote joins it"),
        ("a.jsonl", JSONL + "\n{", "line 4 is not JSON"),
        ("a.jsonl", '{"text": "a", "label": ["b", "c"]}', "line 1, the label"),
        ("a.xlsx", "PK", r"\.csv, \.tsv"),
    ],
)
def test_anything_else_is_refused_with_its_cause(name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content)


def test_row_numbers_are_not_features_unless_they_are_named():
    table = ",id,x,y,label\n0,7,1.5,2e1,3\n"
    with pytest.warns(DataWarning, match="identify its rows"):
        assert read("a.csv", table)[0].value.tolist() == [1.5, 20]
    assert read("a.csv", table, features=("y", "id"))[0].value.tolist() == [20, 7]


def test_a_column_that_counts_the_rows_is_left_out_whatever_its_name():
    table = "SampleNr,x,label\n" + "".join(f"{100 + row},{row % 2},a\n" for row in range(9))
    with pytest.warns(DataWarning, match="samplenr"):
        assert read("a.csv", table)[1].value.tolist() == [1]


def test_one_column_of_text_may_hold_commas():
    examples = read("a.csv", "text\nwell, yes\nno\n", has_labels=False)
    assert [example.value for example in examples] == ["well, yes", "no"]
