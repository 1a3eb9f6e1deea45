"""Compares a checkpoint's logits in Flax with those of transformers, which must be installed.

python -m experiments.language.check --checkpoint=DIR
"""

from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
from absl import app, flags

from experiments.language.pretrained import load_model, load_tokenizer

_CHECKPOINT = flags.DEFINE_string("checkpoint", None, "The model's folder.", required=True)
_LENGTH = 256


def _pytorch_logits(checkpoint: Path, tokens: np.ndarray) -> np.ndarray:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(
        checkpoint, dtype=torch.float32, local_files_only=True
    )
    with torch.no_grad():
        return model(torch.tensor(tokens).long()).logits.numpy()


def main(argv: Sequence[str]) -> None:
    """Prints the error of the logits on the start of the licence, and fails if it is large."""
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}.")
    checkpoint = Path(_CHECKPOINT.value).expanduser()
    text = (Path(__file__).parents[2] / "LICENSE").read_text(encoding="utf-8")
    try:
        tokens = load_tokenizer(checkpoint)(text)[None, :_LENGTH]
        with jax.default_matmul_precision("highest"):
            logits = np.asarray(jax.jit(lambda model: model(tokens))(load_model(checkpoint)))
        expected = _pytorch_logits(checkpoint, tokens)
    except (ValueError, OSError, ModuleNotFoundError) as error:
        raise app.UsageError(str(error)) from error
    relative = np.linalg.norm(logits - expected) / np.linalg.norm(expected)
    largest = np.abs(logits - expected).max()
    print(f"{tokens.size} tokens: relative error {relative:.1e}, largest {largest:.1e}")
    if not relative < 1e-4:
        raise SystemExit("The Flax model does not match PyTorch's.")


if __name__ == "__main__":
    app.run(main)
