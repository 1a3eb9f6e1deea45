"""Checks a model, and a tune of it, through transformers, which must be installed.

python -m experiments.language.check --model=NAME --tuned=DIR --data_dir=DIR
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import app, flags

from experiments.language.pretrained import load_model
from experiments.language.texts import sample_batches, wikitext

_MESSAGES = [
    {"role": "user", "content": "What is 12 + 30, and who wrote {{ this }}?"},
    {"role": "assistant", "content": "It is 42.\n\n  I did."},
]
_TOLERANCE, _TOKENS = 1e-3, 4096


def _pytorch(name: str) -> Any:
    """Returns a function from tokens (n, length) to transformers' logits."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name).float().eval()
    return torch.no_grad(lambda tokens: model(torch.tensor(tokens).long()).logits.numpy())


def check(name: str, text: str) -> None:
    """Prints the largest error of the logits, and fails if they or the tokens differ."""
    import transformers

    model, tokenizer = load_model(name), transformers.AutoTokenizer.from_pretrained(name)
    tokens = model.tokenizer.encode(text)
    is_same = tokens == tokenizer.encode(text)
    if tokenizer.chat_template:
        expected = tokenizer.apply_chat_template(_MESSAGES)["input_ids"]
        is_same &= model.tokenizer.chat(_MESSAGES) == expected
    batch = np.array([tokens[: min(256, model.design.context)]])
    with jax.default_matmul_precision("highest"):
        error = np.abs(jax.jit(type(model).__call__)(model, batch) - _pytorch(name)(batch)).max()
    print(f"{name}: the tokens {'agree' if is_same else 'differ'}, and the logits to {error:.1e}")
    if not (is_same and error < _TOLERANCE):
        raise SystemExit("The model does not match transformers'.")


def divergence(name: str, tuned: str, text: str, length: int) -> float:
    """Returns KL(old ‖ new) on windows of the text, with nothing of jaxcl's."""
    import transformers
    from scipy.special import log_softmax

    tokens = np.array(transformers.AutoTokenizer.from_pretrained(name).encode(text))
    models, total = (_pytorch(name), _pytorch(tuned)), 0.0
    for batch in sample_batches(tokens, (_TOKENS // 512, 512 // length, length)):
        old, new = (log_softmax(model(batch), axis=-1) for model in models)
        total += float(np.sum(np.exp(old) * (old - new), dtype=np.float64))
    return total / _TOKENS


def main(argv: Sequence[str]) -> None:
    """Checks both models on WikiText-2's test part, and prints the tuned one's divergence."""
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}.")
    model, tuned = flags.FLAGS.model, flags.FLAGS.tuned
    text = wikitext(Path(flags.FLAGS.data_dir), "test")
    for name in filter(None, (model, tuned)):
        check(name, text[:5000])
    for length in (128, 512) if tuned else ():
        print(f"KL in windows of {length}: {divergence(model, tuned, text, length):.4f}")


if __name__ == "__main__":
    flags.DEFINE_string("model", "distilbert/distilgpt2", "A name on the Hub, or a folder.")
    flags.DEFINE_string("tuned", None, "The output of `jaxcl tune` for that model.")
    flags.DEFINE_string("data_dir", "data", "The folder with WikiText-2.")
    app.run(main)
