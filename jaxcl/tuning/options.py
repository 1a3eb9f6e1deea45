"""The options of a tune, which are also the flags of its command."""

import dataclasses
import os
from collections.abc import Sequence

from jaxcl._utils.checks import check_count, check_interval
from jaxcl.errors import InputError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments of `tune`.

    Attributes:
        max_kl: The limit on the KL divergence on the model's own samples, in nats for each token.
        keep: Files of further texts or prompts on which the model must stay as it is.
        keep_kl: The limit for each of those, if not `max_kl`.
        steps: The number of steps, if not one epoch or 50, whichever is more.
        learning_rate: AdamW's peak rate, if not 0.2 / the model's width, or 2 / width for LoRA.
        lora_rank: Trains adapters of this rank instead, and merges them at the end.
        batch_size: The rows of a step, if not those of 1,024 tokens, or one for each device.
        max_length: The most tokens in a row. By default, texts are cut and short examples are
            packed to 256, and a longer example may have 1,024.
        held_out: The share of the examples that is not trained on, up to about 2,048 tokens.
        seed: The seed of the order of the rows, and of the adapters.
        checkpoint_interval: The seconds between checkpoints, which are kept in `OUTPUT.partial`.
    """

    max_kl: float = 0.01
    keep: Sequence[str | os.PathLike[str]] = ()
    keep_kl: Sequence[float] = ()
    steps: int | None = None
    learning_rate: float | None = None
    lora_rank: int | None = None
    batch_size: int | None = None
    max_length: int | None = None
    held_out: float = 0.1
    seed: int = 0
    checkpoint_interval: float = 180.0

    def __post_init__(self) -> None:
        if isinstance(self.keep, str | os.PathLike):
            raise InputError("keep must be a list of files.")
        if len(self.keep_kl) not in (0, len(self.keep)):
            raise InputError("keep_kl needs a limit for each file to keep, and no more.")
        for limit in (self.max_kl, *self.keep_kl):
            check_interval("max_kl and keep_kl", limit, "(0, inf)")
        if self.learning_rate is not None:
            check_interval("learning_rate", self.learning_rate, "(0, inf)")
        least = {"steps": 1, "lora_rank": 1, "batch_size": 1, "max_length": 2, "seed": 0}
        for name in (name for name in least if getattr(self, name) is not None):
            check_count(name, getattr(self, name), minimum=least[name])
        check_interval("held_out", self.held_out, "[0, 1)")
        check_interval("checkpoint_interval", self.checkpoint_interval, "[0, inf]")
