"""Fine-tunes facebook/dinov2-small on five tasks of CIFAR-100, with and without protection.

    python -m experiments.dinov2 --data_dir=DIR

Finished runs in --workdir are not repeated, and need neither weights nor data.
"""

import functools
from collections.abc import Sequence
from pathlib import Path

from absl import app, flags

from experiments.dinov2.comparison import compare
from experiments.dinov2.runs import BACKBONE, get_results

_BACKBONE = flags.DEFINE_string("backbone", BACKBONE, "The model's name on the Hub, or its folder.")
_DATA_DIR = flags.DEFINE_string("data_dir", "data", "The folder with CIFAR-100.")
_WORKDIR = flags.DEFINE_string("workdir", "runs/dinov2", "The folder that holds the runs.")
_SEEDS = flags.DEFINE_list("seeds", ["0"], "The seeds to average over.")
flags.register_validator(
    _SEEDS, lambda seeds: seeds and all(map(str.isdecimal, seeds)), "give whole numbers"
)


def main(argv: Sequence[str]) -> None:
    """Runs what is missing and prints the tables."""
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}.")
    data_dir, workdir = Path(_DATA_DIR.value), Path(_WORKDIR.value)
    run = functools.partial(
        get_results, backbone=_BACKBONE.value, data_dir=data_dir, workdir=workdir
    )
    try:
        print(*compare(run, [int(seed) for seed in _SEEDS.value]), sep="\n\n")
    except (ValueError, OSError) as error:
        raise app.UsageError(str(error)) from error


if __name__ == "__main__":
    app.run(main)
