"""Fine-tunes facebook/dinov2-small on five tasks of CIFAR-100, with and without protection.

    python -m experiments.dinov2 --weights=DIR/model.safetensors --data_dir=DIR

Finished runs in --workdir are not repeated, and need neither weights nor data.
"""

import functools
from collections.abc import Sequence
from pathlib import Path

from absl import app, flags

from experiments.dinov2.comparison import compare
from experiments.dinov2.loop import Config
from experiments.dinov2.model import Dinov2
from experiments.dinov2.pytorch_parity import error_against_pytorch
from experiments.dinov2.runs import get_results
from jaxcl._data.published.loading import load_dataset

_REPOSITORY = "facebook/dinov2-small"

_WEIGHTS = flags.DEFINE_string("weights", None, f"The model.safetensors of {_REPOSITORY}.")
_DOWNLOAD = flags.DEFINE_bool("download", False, "Fetch the weights from the Hugging Face Hub.")
_DATA_DIR = flags.DEFINE_string("data_dir", "data", "The folder with CIFAR-100.")
_WORKDIR = flags.DEFINE_string("workdir", "runs/dinov2", "The folder that holds the runs.")
_SEEDS = flags.DEFINE_list("seeds", ["0"], "The seeds to average over.")
_CHECK = flags.DEFINE_bool("check", False, "Only compare the model's output with PyTorch's.")
flags.register_validator(
    _SEEDS, lambda seeds: seeds and all(map(str.isdecimal, seeds)), "give whole numbers"
)


def _find_weights() -> Path | None:
    if _WEIGHTS.value and _DOWNLOAD.value:
        raise ValueError("Pass --weights or --download, not both.")
    if _DOWNLOAD.value:
        from huggingface_hub import hf_hub_download

        hf_hub_download(_REPOSITORY, "config.json")
        return Path(hf_hub_download(_REPOSITORY, "model.safetensors"))
    return Path(_WEIGHTS.value) if _WEIGHTS.value else None


def _check(weights: Path | None, data_dir: Path) -> None:
    if weights is None:
        raise ValueError("--check needs --weights or --download.")
    images = load_dataset("cifar100", data_dir).test.images[:16]
    for resolution in (Config.resolution, 224):
        relative, largest = error_against_pytorch(weights, images, resolution)
        print(f"{resolution} pixels: relative error {relative:.1e}, largest {largest:.1e}")
        if not relative < 1e-4:
            raise SystemExit("The Flax model does not match PyTorch's.")


def _compare(weights: Path | None, data_dir: Path) -> None:
    workdir = Path(_WORKDIR.value)
    run = functools.partial(
        get_results, model=Dinov2(), weights=weights, data_dir=data_dir, workdir=workdir
    )
    print(*compare(run, [int(seed) for seed in _SEEDS.value]), sep="\n\n")


def main(argv: Sequence[str]) -> None:
    """Runs what is missing and prints the tables, or checks the model."""
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}.")
    action = _check if _CHECK.value else _compare
    try:
        action(_find_weights(), Path(_DATA_DIR.value))
    except (ValueError, OSError, ModuleNotFoundError) as error:
        raise app.UsageError(str(error)) from error


if __name__ == "__main__":
    app.run(main)
