"""Tunes `kl_budget` on a benchmark's validation data, and measures its real KL divergences.

    python -m experiments.limit --benchmark=pmnist --data_dir=DIR

Finished runs in --workdir are not repeated, and need no data.
"""

from collections.abc import Sequence
from pathlib import Path

from absl import app, flags

from experiments.limit.show import sweep_table
from experiments.limit.sweep import SWEEPS, read_records, run_sweep

_BENCHMARK = flags.DEFINE_enum("benchmark", "pmnist", list(SWEEPS), "The benchmark.")
_DATA_DIR = flags.DEFINE_string("data_dir", "data", "The folder with the data.")
_WORKDIR = flags.DEFINE_string("workdir", "runs/limit", "The folder that holds the runs.")


def main(argv: Sequence[str]) -> None:
    """Trains the runs that are missing, and prints the table of all."""
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}.")
    benchmark, workdir = _BENCHMARK.value, Path(_WORKDIR.value).expanduser()
    try:
        for record in run_sweep(benchmark, workdir, Path(_DATA_DIR.value).expanduser()):
            print(f"Finished {record['options']}", flush=True)
    except (ValueError, OSError, FloatingPointError) as error:
        raise app.UsageError(str(error)) from error
    print(sweep_table(read_records(workdir, benchmark)).markdown())


if __name__ == "__main__":
    app.run(main)
