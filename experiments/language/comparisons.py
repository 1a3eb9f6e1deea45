"""The runs of each comparison."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from experiments.language.settings import Limit, Projection, Protocol, Run

LORA_RANK = 8
# The settings whose steps are timed.
SKETCH = Projection(sketch_rank=128)
LIMIT = Limit(max_kl=0.01)

_RATES = (3e-5, 1e-4, 3e-4)
_LORA_RATES = (1e-3, 3e-3, 1e-2)


class Comparison(NamedTuple):
    """A protocol, and the runs of each method under it."""

    protocol: Protocol
    methods: Mapping[str, Sequence[Run]]


_DISTILGPT2 = Comparison(
    Protocol(new_text="python"),
    {
        "Plain": [Run(rate=rate, interpolations=(0.25, 0.5, 0.75)) for rate in _RATES],
        "25% replay": [Run(rate=rate, replay=0.25) for rate in _RATES],
        "Projection": [Run(rate=rate, protection=Projection()) for rate in (1e-4, 3e-4, 1e-3)],
        "Limit": [Run(rate=3e-4, protection=Limit(max_kl=kl)) for kl in (0.003, 0.01, 0.03)],
        "LoRA": [Run(rate=rate, lora_rank=LORA_RANK) for rate in _LORA_RATES],
        "LoRA, weight decay": [
            Run(rate=rate, lora_rank=LORA_RANK, weight_decay=10.0) for rate in _LORA_RATES
        ],
        "LoRA, projection": [
            Run(rate=rate, lora_rank=LORA_RANK, protection=Projection()) for rate in _LORA_RATES
        ],
    },
)

_SMOLLM2 = Comparison(
    Protocol(
        new_text="clinc",
        steps=30,
        old_batches=32,
        held_out_batches=6,
        splits=("validation", "test"),
    ),
    {
        "Plain": [Run(rate=1e-4), Run(rate=3e-4)],
        "Projection": [Run(rate=3e-4, protection=SKETCH)],
    },
)

COMPARISONS = {"distilgpt2": _DISTILGPT2, "smollm2": _SMOLLM2}
