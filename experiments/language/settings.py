"""The settings of a fine-tuning run."""

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class Protocol:
    """The data and the budget that all runs of a comparison share.

    Attributes:
        new_text: The name of the text to learn, in `TEXTS`.
        steps: The number of training steps.
        batch_size: The number of sequences in a batch.
        length: The number of predicted tokens in a sequence.
        old_batches: How many batches of old text may be collected or replayed.
        held_out_batches: How many batches of each text are measured, in each split.
        splits: The held-out splits to measure.
        seed: Sets the training batches and the adapters' initial values.
    """

    new_text: str
    steps: int = 40
    batch_size: int = 4
    length: int = 64
    old_batches: int = 48
    held_out_batches: int = 8
    splits: tuple[str, ...] = ("test",)
    seed: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Projection:
    """The options of `collect_moments`, `principal_subspaces` and `constrain`."""

    sketch_rank: int | None = None
    normalize: bool = True
    energy: float = 0.9
    max_rank: int | None = None
    before: bool = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limit:
    """The options of `collect_curvature` and `limit_forgetting`."""

    max_kl: float
    rank: int = 64


@dataclasses.dataclass(frozen=True, kw_only=True)
class Run:
    """One way to fine-tune.

    Attributes:
        rate: AdamW's first learning rate, which decays to zero along a cosine.
        weight_decay: AdamW's weight decay.
        lora_rank: The rank of the adapters. If None, the blocks' own parameters are trained.
        replay: The share of each batch that is replaced by old text.
        protection: How jaxcl protects the old text, if it does.
        interpolations: The run is also measured with these shares of its change of the weights.
    """

    rate: float
    weight_decay: float = 0.0
    lora_rank: int | None = None
    replay: float = 0.0
    protection: Projection | Limit | None = None
    interpolations: tuple[float, ...] = ()
