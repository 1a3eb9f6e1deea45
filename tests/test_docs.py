import ast
import multiprocessing
import re
import runpy
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

from jaxcl import cli, methods
from jaxcl.cli.arguments import parse_report, parse_run
from tests.experiments.tiny_language import write_the_files_of_the_manual
from tests.made_up import random_parts, save_image, write_dataset

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "BUILD.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name
)
def test_the_code_blocks_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if page.name == "language.md":
        write_the_files_of_the_manual()
    code = "\n".join(blocks(page))
    assert "assert" in code
    exec(compile(code, page.name, "exec"), {})
    printed = capsys.readouterr().out
    for output in blocks(page, "text"):
        assert output in printed


@pytest.mark.parametrize(
    "script", sorted((ROOT / "docs" / "examples").glob("*.py")), ids=lambda script: script.name
)
def test_the_examples_run(script):
    assert "assert" in script.read_text(encoding="utf-8")
    runpy.run_path(str(script), run_name="__main__")


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)


def anchors(page):
    """Returns the anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    table = prose(ROOT / "README.md").partition("## Documentation")[2]
    for page in PAGES[1:]:
        assert f"]({page.relative_to(ROOT).as_posix()})" in table


def test_the_pages_that_the_source_names_exist():
    for folder in ("jaxcl", "experiments", "tests"):
        for path in (ROOT / folder).rglob("*.py"):
            for page in re.findall(r"docs/\w+\.md", path.read_text(encoding="utf-8")):
                assert (ROOT / page).exists(), f"{path} names {page}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_files_that_a_page_names_exist(page):
    # Names with capitals, such as surface_COMMIT.json, are patterns.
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


def test_the_names_in_the_guide_for_developers_are_defined():
    modules = [*(ROOT / "jaxcl").rglob("*.py"), ROOT / "tests" / "resumable.py"]
    known = {name for path in modules for name in (path.name, path.stem, path.parent.name)}
    known.update(*map(defined_names, modules))
    for record in (methods.Method, methods.StepRule, methods.MethodState):
        known.update(record.__annotations__)
    for name in re.findall(r"`([A-Za-z_.]+)`", prose(ROOT / "BUILD.md")):
        if not name.endswith((".json", ".toml", ".venv")):
            assert name in known or set(name.split(".")) <= known, name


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


@pytest.mark.parametrize(
    "page", [page for page in PAGES if commands("jaxcl", pages=[page])], ids=lambda page: page.name
)
@pytest.mark.usefixtures("example_code")
def test_the_commands_run_for_one_epoch_of_two_tasks(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_the_files_that_the_docs_name()
    for arguments in commands("jaxcl", pages=[page]):
        # These need a cluster or TFDS, which test_devices.py and test_tfds.py stand in for.
        if not re.search("--coordinator|tfds:", " ".join(arguments)):
            shorter = (
                ["--epochs=1"] if "--scenario=domains" in arguments else ["--tasks=2", "--epochs=1"]
            )
            shorter = shorter if arguments[0] == "run" else []
            assert cli.main([*arguments, *shorter]) == 0, arguments
    assert list(Path("runs").glob("*/seed0/results.json"))


def check_flags(module, *arguments):
    sys.argv = [module, *arguments, "--only_check_args"]
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def test_every_experiment_takes_the_flags_that_the_docs_give_it():
    # absl's flags are global, so each needs a process. A fork server imports jaxcl only once.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    assert commands("python", "-m")
    for arguments in commands("python", "-m"):
        process = context.Process(target=check_flags, args=arguments)
        process.start()
        process.join()
        assert process.exitcode == 0, arguments


def test_the_api_reference_is_current():
    builder = runpy.run_path(str(ROOT / "docs" / "build_api.py"))
    assert builder["PAGE"].read_text(encoding="utf-8") == builder["api_page"]()
