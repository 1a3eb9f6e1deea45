"""The options of a user's factory arrive with the values that were written."""

import math
import sys
from pathlib import Path

import pytest

from jaxcl.cli.arguments import parse_run
from jaxcl.errors import InputError

FACTORY = """
def make(flags=(True,), sizes=(1,), names=("a",), tag="a", opt=None, on=True, items=3,
         values=(1.0,), limit=float("inf"), name="small"): ...
"""


@pytest.fixture(autouse=True)
def beside_the_factory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("factory.py").write_text(FACTORY)
    yield
    sys.modules.pop("factory", None)


def from_file(name, text, *flags):
    Path(name).write_text(text)
    return parse_run([f"--config={name}", *flags])


@pytest.mark.parametrize(
    ("suffix", "option", "text", "value"),
    [
        ("yaml", "flags", "[false, Yes]", (False, True)),
        ("yaml", "sizes", "[1_000, 1e-1, .inf]", (1000, 0.1, math.inf)),
        ("yaml", "names", "['0', 'no', b]", ("0", "no", "b")),
        ("yaml", "names", "[None, 1]", ("None", 1)),
        ("yaml", "on", "'no'", False),
        ("yaml", "opt", "no", False),
        ("yaml", "opt", "FALSE", False),
        ("yaml", "opt", "'5'", "5"),
        ("yaml", "opt", "inf", math.inf),
        ("yaml", "on", "off", False),
        ("yaml", "tag", "no", "no"),
        ("yaml", "tag", "1.10", "1.10"),
        ("toml", "names", '["0", "1"]', ("0", "1")),
        ("toml", "opt", '"5"', "5"),
        ("toml", "opt", '"no"', "no"),
        ("toml", "opt", "[1, inf]", (1, math.inf)),
        ("toml", "tag", '"None"', "None"),
        ("toml", "items", "5", 5),
        ("toml", "values", "[2.0, 3.0]", (2.0, 3.0)),
        ("toml", "limit", "5", 5.0),
        ("toml", "name", '"large"', "large"),
    ],
)
def test_an_option_has_the_value_that_was_written(suffix, option, text, value):
    line = f"config.network.{option}{': ' if suffix == 'yaml' else ' = '}{text}"
    options = from_file(f"a.{suffix}", line, "--network=factory:make").config.network.to_dict()
    assert repr(options[option]) == repr(value)
    assert len(options) == 10


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("flags=(false,true)", "is not a Python literal"),
        ("opt=[false]", "is not a Python literal"),
        ("sizes=many", r"takes values like \(1,\)"),
        ("sizes={1,2}", "cannot be read"),
        ("limit=nan", "--config.method.limit must not be NaN"),
    ],
)
def test_a_value_that_would_be_misread_is_refused(flag, cause):
    with pytest.raises(ValueError, match=cause):
        parse_run(["--method=factory:make", f"--config.method.{flag}"])


@pytest.mark.parametrize(
    ("flag", "value"), [("--config.method.opt", True), ("--noconfig.method.opt", False)]
)
def test_an_option_without_a_type_may_be_a_switch_and_then_takes_no_value(flag, value):
    config = parse_run(["--method=factory:make", flag, "--tasks=2"]).config
    assert (config.method.opt, config.protocol.tasks) == (value, 2)


def test_a_file_that_is_nested_too_deeply_is_refused():
    with pytest.raises(ValueError, match=r"Cannot read a\.json"):
        from_file("a.json", "[" * 100_000)


def aliases(first, *, width, depth):
    lines = (f"a{i + 1}: &a{i + 1} [{', '.join([f'*a{i}'] * width)}]" for i in range(depth))
    return "\n".join([f"a0: &a0 {first}", *lines])


HUGE = {
    "deep.json": '{"a":' * 100_000 + "1" + "}" * 100_000,
    "objects.json": '{"a":' * 500 + "1" + "}" * 500,
    "lists.json": '{"config.method.energy":' + "[" * 600 + "]" * 600 + "}",
    "key.toml": "a." * 100_000 + "a = 1",
    "tables.toml": "a." * 2000 + "a = 1",
    "lists.toml": "a = " + "[" * 5000 + "]" * 5000,
    "lists.yaml": "a: " + "[" * 5000 + "]" * 5000,
    "wide.yaml": aliases("[1, 1]", width=10, depth=12),
    "empty.yaml": aliases("[]", width=300, depth=8),
    "text.yaml": aliases("x" * 5000, width=100, depth=1),
    "chain.yaml": aliases("[]", width=1, depth=600),
    "circle.yaml": "config: &a {method: *a}",
    "key.yaml": "? [a]\n: 1",
}


@pytest.mark.parametrize("name", HUGE)
def test_a_deep_wide_or_circular_file_is_refused_in_a_short_line(name):
    with pytest.raises(InputError, match=rf"^Cannot read {name}: .{{5,200}}$"):
        from_file(name, HUGE[name])


@pytest.mark.parametrize("text", ["-" * 9000 + "1", "1+" * 9000 + "1", "9" * 400], ids=len)
def test_a_value_that_python_cannot_parse_or_hold_is_refused(text):
    with pytest.raises(InputError, match="cannot be read"):
        from_file("a.yaml", f"config.protocol.learning_rate: {text}")


def test_yaml_may_repeat_a_value_by_an_alias():
    protocol = from_file("a.yaml", "tasks: &n 3\nepochs: *n").config.protocol
    assert (protocol.tasks, protocol.epochs) == (3, 3)


def test_yaml_may_have_an_empty_section_and_its_own_words_for_a_switch():
    text = "benchmark: split_mnist\nshuffle_classes: yes\nconfig:\n  method:\n    # rank: 1\n"
    assert from_file("a.yaml", text).config.protocol.shuffle_classes is True


def test_a_flag_overrides_its_alternative_in_a_file():
    assert list(from_file("a.toml", "seeds = [0, 1]", "--seed=3").seeds) == [3]
    assert list(from_file("a.toml", "seed = 3", "--seeds=0,1").seeds) == [0, 1]
    request = from_file("a.toml", 'benchmark = "pmnist"', "--dataset=a.npz")
    assert request.prepare.args[0] == "own_split"
    request = from_file("a.toml", 'dataset = "a.npz"\nscenario = "classes"', "--benchmark=pmnist")
    assert request.prepare.args[0] == "pmnist"
