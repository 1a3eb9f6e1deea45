import ast
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
# From the bottom up, as in BUILD.md. A module belongs to the longest name that it starts with.
PARTS = [
    *("errors", "_utils", "metrics", "pretrained", "subspaces", "head", "_tracing"),
    *(f"_protection.{part}" for part in ("overrides", "collect", "projection", "limit")),
    *(f"_protection.{part}" for part in ("extension", "inspection", "files", "__init__")),
    *("transforms", "testing", "methods", "__init__", "training", "_data", "_networks"),
    *("_scenarios", "benchmarks", "runs", "reporting", "classifier", "tuning", "cli", "__main__"),
]


def height(module):
    parts = [part for part in PARTS if f"{module}.".startswith(f"{part}.")]
    return PARTS.index(max(parts, key=len))


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, _, module = f"{prefix}{alias.name}.__init__".partition(".")
                if package == "jaxcl":
                    yield module


def test_imports_point_down():
    for path in (ROOT / "jaxcl").rglob("*.py"):
        own = ".".join(path.relative_to(ROOT / "jaxcl").with_suffix("").parts)
        for module in imported_modules(path):
            assert height(module) <= height(own), f"{path} imports {module}"


def test_importing_jaxcl_loads_no_data_plotting_or_checkpoint_library():
    script = "import sys, jaxcl; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=ROOT).split()
    assert "optax" in loaded
    assert not {"huggingface_hub", "jinja2", "safetensors", "tokenizers"} & set(loaded)
    assert not {"matplotlib", "orbax", "tensorflow", "PIL", "tqdm", "ml_collections"} & set(loaded)
