"""Compares `jaxcl tune` with other ways to teach a language model the intents of CLINC150.

    python -m experiments.language --model=distilgpt2 --checkpoint=NAME_OR_DIR --data_dir=DIR

Finished runs in --workdir are not repeated. Without --checkpoint, it only shows those.
"""

from collections.abc import Sequence
from pathlib import Path

from absl import app, flags

from experiments.command import save
from experiments.language.runs import Trainer, compare
from experiments.language.settings import COMPARISONS, Protocol
from experiments.language.show import comparison_table, tuning_table
from jaxcl.cli.jax_setup import caching_in, default_cache

_MODEL = flags.DEFINE_enum("model", "distilgpt2", list(COMPARISONS), "The model to compare on.")
_CHECKPOINT = flags.DEFINE_string("checkpoint", None, "Its name on the Hub, or its folder.")
_DATA_DIR = flags.DEFINE_string("data_dir", "data", "The folder with WikiText-2 and CLINC150.")
_WORKDIR = flags.DEFINE_string("workdir", "runs/language", "Scores go to WORKDIR/MODEL.")
_SCRATCH = flags.DEFINE_string("scratch", "runs/tuned", "Models, up to 7 GB, go to SCRATCH/MODEL.")
_OUTPUT = flags.DEFINE_string("output", "tables", "Tables go to OUTPUT/MODEL.")


def main(argv: Sequence[str]) -> None:
    """Trains the runs that are missing, and shows the results."""
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}.")
    model, protocol, score = _MODEL.value, Protocol(), None
    workdir, scratch, output = (
        Path(flag.value, model).expanduser() for flag in (_WORKDIR, _SCRATCH, _OUTPUT)
    )
    if _CHECKPOINT.value:
        data_dir = Path(_DATA_DIR.value).expanduser()
        score = Trainer(_CHECKPOINT.value, data_dir, scratch, protocol).score
    try:
        with caching_in(default_cache()):
            found = {model: compare(COMPARISONS[model], protocol, workdir, score)}
        save({"table": comparison_table(found), "tuning": tuning_table(found)}, output)
    except (ValueError, OSError) as error:
        raise app.UsageError(str(error)) from error


if __name__ == "__main__":
    app.run(main)
