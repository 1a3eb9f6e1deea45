import subprocess
import sys
from pathlib import Path

from experiments import pmnist_table
from experiments.rows import run_row
from jaxcl.reporting.tables import format_mean

ROOT = Path(__file__).parents[1]


def print_tables(experiment, data_dir, *flags):
    flags = ["--workdir=experiments/results", f"--data_dir={data_dir}", *flags]
    command = [sys.executable, "-X", "utf8", "-m", f"experiments.{experiment}", *flags]
    return subprocess.check_output(command, cwd=ROOT, encoding="utf-8").strip().split("\n\n")


def test_the_tables_in_the_docs_come_from_the_stored_runs_at_todays_settings(tmp_path):
    tables = print_tables("pmnist_table", tmp_path)
    assert len(tables) == 2
    for table in tables:
        assert table in (ROOT / "docs" / "results.md").read_text(encoding="utf-8")


def test_so_do_the_cifar_table_and_the_figure_of_ranks(tmp_path):
    figure = tmp_path / "ranks.png"
    (table,) = print_tables(
        "cifar100_table",
        tmp_path,
        "--rows=finetune,gpm,trgp,lmsp,adam_nscl,lrfr",
        f"--figure={figure}",
    )
    assert table in (ROOT / "docs" / "benchmarks.md").read_text(encoding="utf-8")
    assert figure.read_bytes().startswith(b"\x89PNG")


def test_the_readme_repeats_the_same_figures():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    for name in ("finetune", "gpm", "trgp", "cuber", "lmsp"):
        runs = [stored(name, seed) for seed in range(3)]
        acc, bwt = (format_mean([run[metric] for run in runs]) for metric in ("acc", "bwt"))
        assert f"| `{name}` | {acc} | {bwt} |" in readme


def stored(name, seed):
    root = ROOT / "experiments" / "results"
    return run_row("pmnist", pmnist_table.ROWS[name], seed, data_dir=root, root=root)


def test_a_missing_run_is_trained_and_saved(tmp_path):
    results = run_row("demo", pmnist_table.ROWS["finetune"], 1, data_dir=tmp_path, root=tmp_path)
    assert len(list(tmp_path.glob("demo-finetune-*/seed1/results.json"))) == 1
    assert f"{results['acc']:.2f}" in pmnist_table.accuracy_table({"finetune": [results]})
