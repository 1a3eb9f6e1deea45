"""Fine-tunes a pretrained language model with each method, and measures what it forgets.

    python -m experiments.language --model=distilgpt2 --checkpoint=DIR --data_dir=DIR

Finished runs in --workdir are not repeated. Without --checkpoint, it only shows those.
"""

from collections.abc import Sequence
from pathlib import Path

from absl import app, flags

from experiments.command import save
from experiments.language.comparisons import COMPARISONS
from experiments.language.runs import read_results, train_missing
from experiments.language.show import show

_MODEL = flags.DEFINE_enum("model", "distilgpt2", list(COMPARISONS), "The model to compare on.")
_CHECKPOINT = flags.DEFINE_string("checkpoint", None, "The folder with that model's files.")
_DATA_DIR = flags.DEFINE_string("data_dir", "data", "The folder with WikiText-2 and CLINC150.")
_WORKDIR = flags.DEFINE_string("workdir", "runs/language", "Runs go to WORKDIR/MODEL.")
_OUTPUT = flags.DEFINE_string("output", "tables", "Tables and figures go to OUTPUT/MODEL.")


def main(argv: Sequence[str]) -> None:
    """Trains the runs that are missing, and shows the results."""
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}.")
    model = _MODEL.value
    comparison, folder = COMPARISONS[model], Path(_WORKDIR.value, model).expanduser()
    try:
        if _CHECKPOINT.value:
            checkpoint = Path(_CHECKPOINT.value).expanduser()
            data_dir = Path(_DATA_DIR.value).expanduser()
            train_missing(comparison, folder, checkpoint=checkpoint, data_dir=data_dir)
        save(show(model, read_results(comparison, folder)), Path(_OUTPUT.value, model).expanduser())
    except (ValueError, OSError) as error:
        raise app.UsageError(str(error)) from error


if __name__ == "__main__":
    app.run(main)
