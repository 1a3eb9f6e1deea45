import ast
import itertools
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
# From the bottom up, as in BUILD.md.
PARTS = [
    *("_utils", "metrics", "subspaces", "_tracing", "_protection", "transforms", "testing"),
    *("methods", "__init__", "training", "_data", "_networks", "benchmarks", "_driver"),
    *("runs", "reporting", "cli", "__main__"),
]


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, part, *_ = f"{prefix}{alias.name}.__init__".split(".")
                if package == "jaxcl":
                    yield part


def test_imports_point_down():
    for path in (ROOT / "jaxcl").rglob("*.py"):
        own = path.relative_to(ROOT / "jaxcl").parts[0].removesuffix(".py")
        for part in imported_parts(path):
            assert PARTS.index(part) <= PARTS.index(own), f"{path} imports {part}"


def test_no_two_modules_have_names_that_differ_only_by_an_ending():
    paths = (ROOT / "jaxcl").rglob("*.py")
    names = [path.parent.name if path.stem == "__init__" else path.stem for path in paths]
    endings = ("", "s", "es", "e", "ed", "er", "ing", "ner", "ning", "ion", "ions", "time")
    stems = [
        (name, {name.strip("_").removesuffix(e) for e in endings if name.endswith(e)})
        for name in names
        if name != "er"
    ]
    pairs = itertools.combinations(stems, 2)
    assert [(one, other) for (one, these), (other, those) in pairs if these & those] == []


def test_importing_jaxcl_loads_no_data_plotting_or_checkpoint_library():
    script = "import sys, jaxcl; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=ROOT).split()
    assert "optax" in loaded
    assert not {"matplotlib", "orbax", "tensorflow", "PIL", "tqdm", "ml_collections"} & set(loaded)
