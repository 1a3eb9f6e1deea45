import ast
import collections
import importlib
import inspect
import multiprocessing
import pkgutil
import re
import runpy
import shlex
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

from jaxcl import cli, methods
from jaxcl.cli.arguments import parse_report, parse_run
from tests.classifier.common import REQUESTS, write_photos, write_table
from tests.made_up import random_parts, save_image, write_dataset
from tests.tuning.common import facts, write_records

ROOT = Path(__file__).parents[1]
API = ROOT / "docs" / "api.md"
MANUAL = [ROOT / "README.md", ROOT / "BUILD.md", *sorted({*(ROOT / "docs").glob("*.md")} - {API})]
PAGES = [*MANUAL, API, ROOT / "experiments" / "results" / "README.md"]
EXAMPLES = sorted((ROOT / "docs" / "examples").glob("*.py"))


def short(path):
    return path.relative_to(ROOT).as_posix()


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


class NotingAssertions(ast.NodeTransformer):
    """Follows each `assert`, and each call of an `assert_*`, with a call that notes its line."""

    def __init__(self):
        self.lines = set()

    def visit_Assert(self, node):
        self.lines.add(node.lineno)
        return [node, *ast.parse(f"_passed({node.lineno})").body]

    def visit_Expr(self, node):
        is_assertion = re.match(r"[\w.]*\bassert_\w+\(", ast.unparse(node))
        return self.visit_Assert(node) if is_assertion else node


def run_program(code):
    """Runs a program, which must have assertions and must reach every one of them."""
    noting, passed = NotingAssertions(), set()
    tree = noting.visit(ast.parse(code))
    names = {"__name__": "__main__", "_passed": passed.add}
    with warnings.catch_warnings():  # A program may set filters.
        exec(compile(tree, "program", "exec", optimize=0), names)
    assert passed, "The program checks nothing."
    assert passed == noting.lines, "The program skips the assertions on some lines."


@pytest.mark.slow
@pytest.mark.parametrize(
    "code",
    [
        "text = 'assert'  # assert",
        "def main():\n    assert False",
        "assert True\nfor _ in []:\n    jaxcl.testing.assert_orthonormal(None)",
    ],
)
def test_a_program_whose_assertions_do_not_run_fails(code):
    with pytest.raises(AssertionError, match="The program"):
        run_program(code)


@pytest.mark.slow
@pytest.mark.parametrize("path", [*filter(blocks, PAGES), *EXAMPLES], ids=short)
@pytest.mark.usefixtures("hub")
def test_the_programs_run(path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    code = path.read_text(encoding="utf-8") if path in EXAMPLES else "\n".join(blocks(path))
    if "old.txt" in code:
        for name, words in {"old.txt": "aa ab ba", "new.txt": "X=1 Y=2 Z=3"}.items():
            Path(name).write_text(" ".join(np.random.default_rng(0).choice(words.split(), 5000)))
    run_program(code)
    printed = capsys.readouterr().out
    for output in blocks(path, "text"):
        assert output in printed


def test_the_manual_is_at_most_21000_words():
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in MANUAL) <= 21_000


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)


def anchors(page):
    """Returns the anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=short)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    table = prose(ROOT / "README.md").partition("## Documentation")[2]
    for page in (*MANUAL[1:], API, ROOT / "CHANGELOG.md"):
        assert f"]({short(page)})" in table


def test_the_manual_links_to_every_example():
    text = "".join(map(prose, MANUAL))
    for example in EXAMPLES:
        assert f"examples/{example.name})" in text


def test_the_pages_that_the_source_names_exist():
    for folder in ("jaxcl", "experiments", "tests"):
        for path in (ROOT / folder).rglob("*.py"):
            for page in re.findall(r"docs/\w+\.md", path.read_text(encoding="utf-8")):
                assert (ROOT / page).exists(), f"{path} names {page}"


@pytest.mark.parametrize("page", PAGES, ids=short)
def test_the_files_that_a_page_names_exist(page):
    for path in re.findall(r"`((?:jaxcl|tests|experiments|docs|\.ci)/[a-z\d_/.]*)`", prose(page)):
        assert (ROOT / path).exists(), path


def defined_names(path):
    """Returns the names of a module's constants, and of its classes and functions at any depth."""
    module = ast.parse(path.read_text(encoding="utf-8"))
    names = {n.name for n in ast.walk(module) if isinstance(n, ast.FunctionDef | ast.ClassDef)}
    for node in module.body:
        if isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            names |= {n.id for t in targets for n in ast.walk(t) if isinstance(n, ast.Name)}
    return names


@pytest.mark.parametrize("name", ["lmsp.md", "lrfr.md"])
def test_each_part_of_a_paper_is_mapped_to_functions_that_its_file_defines(name):
    tables = re.findall(r"\| Function \| File \|\n.*\n((?:\|.*\n)+)", prose(ROOT / "docs" / name))
    assert tables
    for row in "".join(tables).splitlines():
        *_, functions, file = (re.findall(r"`(.+?)`", cell) for cell in row.strip("|").split("|"))
        assert functions, row
        assert set(functions) <= defined_names(ROOT / file[0]), row


def public_names():
    """Returns {name: value} for all that the public modules export."""
    modules = re.findall(r"^## (.*)", prose(API), re.M)
    return {n: getattr(m, n) for m in map(importlib.import_module, modules) for n in m.__all__}


def test_the_guide_for_developers_names_what_is_public_or_in_a_file_that_it_names_there():
    fields = {
        *methods.Method._fields,
        *(f"step.{name}" for name in methods.StepRule.__annotations__),
        *(f"MethodState.{name}" for name in methods.MethodState.__annotations__),
    }
    known = {*public_names(), *fields, "jaxcl", "pyproject.toml", "__all__", "jit"}
    # A passage is a paragraph, an item of a list or a row of a table.
    for passage in re.split(r"\n(?=\n|- |\d\. |\|)", prose(ROOT / "BUILD.md")):
        files = [ROOT / file for file in re.findall(r"`([\w/]+\.py)`", passage)]
        names = set(re.findall(r"`([A-Za-z_][A-Za-z_.]*)`", passage))
        assert names <= known.union(*map(defined_names, files)), passage


@pytest.mark.parametrize("page", MANUAL, ids=short)
def test_the_public_names_and_options_that_a_page_names_exist(page):
    modules = "jaxcl|methods|training|runs|tuning|classifier(?!\\.npz)"
    for name in re.findall(rf"`((?:{modules})\.[\w.]+)", prose(page)):
        pkgutil.resolve_name(f"jaxcl.{name.removeprefix('jaxcl.')}")
    functions = [*filter(inspect.isfunction, public_names().values()), methods.Task]
    options = {name for function in functions for name in inspect.signature(function).parameters}
    options.add("use_running_average")  # It is Flax's.
    assert set(re.findall(r"`([a-z_]+)=", prose(page))) <= options


def commands(*start, pages=PAGES):
    lines = "".join(block for page in pages for block in blocks(page, "sh")).replace("\\\n", "")
    words = (shlex.split(line, comments=True) for line in lines.splitlines())
    return [command[len(start) :] for command in words if command[: len(start)] == list(start)]


@pytest.fixture
def example_code(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs" / "examples")
    yield
    sys.modules.pop("mine", None)


def test_the_file_of_flags_is_valid(tmp_path):
    (text,) = blocks(ROOT / "docs" / "command.md", "toml")
    (tmp_path / "flags.toml").write_text(text, encoding="utf-8")
    assert parse_run([f"--config={tmp_path / 'flags.toml'}"]).config.method.energy == (0.99,)


@pytest.mark.usefixtures("example_code")
def test_jaxcl_takes_the_flags_of_every_shell_command():
    for name, parse in (("run", parse_run), ("report", parse_report)):
        assert commands("jaxcl", name)
        for arguments in commands("jaxcl", name):
            parse(arguments)


def write_the_files_that_the_docs_name():
    for name in ("mnist", "fashion_mnist"):
        write_dataset(name, Path("data"), train_per_class=4, test_per_class=1)
    (images, labels), _ = random_parts("notmnist", train_per_class=8, test_per_class=1)
    np.savez("notmnist.npz", x=images, y=labels)
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        save_image(Path("photos", str(label), f"{index}.png"), image)
    for seed, folder in enumerate(("week1", "week2", "test")):
        write_photos(folder, seed=seed)
    save_image(Path("photo.jpg"), images[0])
    write_records("data.jsonl", facts("red")), write_records("more.jsonl", facts("big", 9))
    for name in ("prompts.txt", "python.txt"):
        Path(name).write_text("Item 99 is\n")
    write_table("jan.csv", REQUESTS, ("text", "intent"))


def shortened(arguments):
    """Returns a command that trains a narrow network for one epoch of two tasks."""
    if arguments[0] == "tune":
        return [*arguments, "--steps=2"]
    if arguments[0] != "run":
        return arguments
    text, changes = " ".join(arguments), ["--epochs=1"]
    if "--scenario=domains" not in text:
        changes.append("--tasks=2")
    if "--dataset" in text:
        changes += ["--image_size=8", "--config.protocol.width=2"]
    return [*arguments, *changes]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if commands("jaxcl", pages=[page])], ids=short
)
@pytest.mark.usefixtures("example_code", "hub")
def test_the_commands_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_the_files_that_the_docs_name()
    for arguments in commands("jaxcl", pages=[page]):
        # These need a cluster or TFDS, which test_devices.py and test_tfds.py stand in for.
        if not re.search("--coordinator|tfds:", " ".join(arguments)):
            assert cli.main(shortened(arguments)) == 0, arguments
    if commands("jaxcl", "run", pages=[page]):
        assert list(Path("runs").glob("*/seed0/results.json"))
    if commands("jaxcl", "learn", pages=[page]):
        assert Path("shop", "classifier.npz").exists()
    if commands("jaxcl", "tune", pages=[page]):
        assert Path("tuned", "model.safetensors").exists()


def check_flags(module, *arguments):
    sys.argv = [module, *arguments, "--only_check_args"]
    runpy.run_module(module, run_name="__main__", alter_sys=True)


@pytest.mark.slow
def test_every_experiment_takes_the_flags_that_the_docs_give_it():
    # absl's flags are global, so each needs a process. A fork server imports what they share once.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "experiments.rebuild_docs"])
    assert commands("python", "-m")
    for arguments in commands("python", "-m"):
        process = context.Process(target=check_flags, args=arguments)
        process.start()
        process.join()
        assert process.exitcode == 0, arguments


def test_the_api_reference_is_current():
    builder = runpy.run_path(str(ROOT / "docs" / "build_api.py"))
    assert API.read_text(encoding="utf-8") == builder["api_page"]()


def test_the_api_reference_has_each_public_function_and_class_once():
    listed, exported = collections.Counter(), set()
    for section in re.split(r"^## ", prose(API), flags=re.M)[1:]:
        module = importlib.import_module(section.partition("\n")[0])
        names = re.findall(r"^### (?:.*\.)?(\w+)$", section, re.M)
        listed.update(getattr(module, name) for name in names)
        exported.update(filter(callable, (getattr(module, name) for name in module.__all__)))
    assert listed == collections.Counter(exported)
    headings = re.findall(r"^#+ (.*)", prose(API), re.M)
    assert len(headings) == len(set(headings))
