"""The runs of the comparison, and the rule that chooses among them."""

import dataclasses
from collections.abc import Mapping, Sequence

from experiments.store import Results

LORA_RANK = 8
# A method that protects is held to this divergence on WikiText-2's validation part.
ALLOWED_KL = 0.025


@dataclasses.dataclass(frozen=True, kw_only=True)
class Protocol:
    """The data and the budget that all runs share.

    Attributes:
        intents: The number of intents that a tune teaches.
        steps: Its number of steps.
        batch_size: The rows of a step, which have up to 256 tokens each.
        requests: The validation and the test requests of each intent.
        old_tokens: The validation and the test tokens of WikiText-2.
    """

    intents: int = 30
    steps: int = 30
    batch_size: int = 2
    requests: tuple[int, int] = (10, 30)
    old_tokens: tuple[int, int] = (2048, 4096)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Run:
    """One way to fine-tune.

    Attributes:
        rate: The peak learning rate.
        lora_rank: The rank of the adapters. If None, the blocks' matrices are trained.
        penalty: The weight in the loss of the KL divergence on the model's own samples.
        max_kl: If given, the run is `jaxcl tune` with this limit.
    """

    rate: float
    lora_rank: int | None = None
    penalty: float = 0.0
    max_kl: float | None = None


Methods = Mapping[str, Sequence[Run]]


def _methods(rates: Sequence[float]) -> Methods:
    """Gives each method a run at each rate. Adapters get ten times the rates."""
    return {
        "Plain": [Run(rate=rate) for rate in rates],
        "LoRA": [Run(rate=10 * rate, lora_rank=LORA_RANK) for rate in rates],
        "Penalty": [Run(rate=rate, penalty=1.0) for rate in rates],
        "jaxcl": [Run(rate=rate, max_kl=0.01) for rate in rates],
        "jaxcl, LoRA": [Run(rate=10 * rate, lora_rank=LORA_RANK, max_kl=0.01) for rate in rates],
    }


COMPARISONS = {"distilgpt2": _methods((1e-4, 3e-4, 1e-3)), "smollm2": _methods((3e-4, 1e-3))}
# These methods' chosen runs are followed by a second tune, on other intents.
REPEATED = ("Plain", "jaxcl")


def choose(runs: Sequence[Run], scores: Sequence[Results]) -> Run:
    """Returns the run with the least validation loss.

    If the method protects, any runs within `ALLOWED_KL` come first.
    """

    def rank(pair: tuple[Run, Results]) -> tuple[bool, float]:
        run, score = pair
        return bool(run.penalty or run.max_kl) and score["kl"] > ALLOWED_KL, score["loss"]

    return min(zip(runs, scores, strict=True), key=rank)[0]
