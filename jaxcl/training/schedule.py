"""The training settings of a run: its optimizer, its learning rates, and when a task stops."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax

from jaxcl._utils.checks import check_choice, check_count, check_interval
from jaxcl._utils.pytrees import PyTree, leaves_by_path
from jaxcl.errors import InputError
from jaxcl.training.optimizers import (
    NAMED_OPTIMIZERS,
    OptimizerFn,
    OptimizerSettings,
    Rates,
    parameter_group,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule:
    """The epochs, optimizer and learning rates with which each stage of each task is trained.

    Attributes:
        epochs: The most epochs of a stage.
        batch_size: The size of a training batch. A last, short one is kept.
        learning_rate: The learning rate of the weights.
        later_learning_rate: Their rate in the first stage of each later task, if it differs.
        head_learning_rate: The rate of the heads, if it differs: the parameters under a name that
            ends in "head", in any case, with or without a number.
        norm_learning_rate: The rate under a name that ends in "norm", as `BatchNorm_0` does.
        optimizer: "sgd", "momentum" (0.9), "adam", "adamw", or any function from a learning rate
            to an optax optimizer, such as `optax.lion`. The function is given a traced rate, once
            for each group of parameters with a rate of its own. It starts afresh in each stage.
        weight_decay: The weight decay of all parameters except the heads. It is added to the
            gradient, but "adamw" decouples it.
        milestones: The numbers of epochs after which all rates are divided by `divisor`.
        patience: If positive, the rates are also divided after so many epochs without a new lowest
            validation loss, and a stage ends with the parameters that had the lowest.
        divisor: What the rates are divided by.
        min_learning_rate: A stage ends once the weights' rate is below this.
        evaluation_batch_size: The size of the shuffled batches for validation and test. It matters
            to a model that normalises by its batch.
        min_steps: A shorter task gets a multiple of `epochs` and `milestones`, and no `patience`.
    """

    epochs: int
    batch_size: int
    learning_rate: float
    later_learning_rate: float | None = None
    head_learning_rate: float | None = None
    norm_learning_rate: float | None = None
    optimizer: str | OptimizerFn = "sgd"
    weight_decay: float = 0.0
    milestones: tuple[int, ...] = ()
    patience: int = 0
    divisor: float = 2.0
    min_learning_rate: float = 0.0
    evaluation_batch_size: int = 2000
    min_steps: int = 0

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size", "evaluation_batch_size"):
            check_count(name, getattr(self, name))
        check_interval("learning_rate", self.learning_rate, "(0, inf)")
        for name in ("later_learning_rate", "head_learning_rate", "norm_learning_rate"):
            if getattr(self, name) is not None:
                check_interval(name, getattr(self, name), "[0, inf)")
        if hasattr(self.optimizer, "update"):
            raise InputError(
                "optimizer must be a function of the learning rate, such as optax.adam, and not an "
                "optimizer that has its rate already, such as optax.adam(1e-3)."
            )
        if not callable(self.optimizer):
            check_choice("optimizer", self.optimizer, NAMED_OPTIMIZERS)
        check_interval("weight_decay", self.weight_decay, "[0, inf)")
        for milestone in self.milestones:
            check_count("milestones", milestone)
        for name in ("patience", "min_steps"):
            check_count(name, getattr(self, name), minimum=0)
        check_interval("divisor", self.divisor, "[1, inf)")
        check_interval("min_learning_rate", self.min_learning_rate, "[0, inf)")

    def check_suits(self, params: PyTree) -> None:
        """Raises if a rate is set for parameters that the model does not have."""
        for group in self.optimizer_settings.separate_groups:
            if group not in map(parameter_group, leaves_by_path(params)):
                kind = group.removesuffix("s")
                raise InputError(
                    f'{kind}_learning_rate is set, but no layer\'s name ends in "{kind}".'
                )

    @property
    def optimizer_settings(self) -> OptimizerSettings:
        """The optimizer's settings other than the learning rates."""
        rates = {"heads": self.head_learning_rate, "norms": self.norm_learning_rate}
        separate = tuple(group for group, rate in rates.items() if rate is not None)
        return OptimizerSettings(self.optimizer, self.weight_decay, separate)

    def multiple(self, examples: int) -> int:
        """Returns the multiple of `epochs` with which so many examples make `min_steps`."""
        steps = self.epochs * math.ceil(examples / self.batch_size)
        return max(1, math.ceil(self.min_steps / steps))

    def rates(self, *, task: int, stage: int, epoch: int, plateaus: int = 0) -> Rates:
        """Returns the learning rates of an epoch. Tasks, stages and epochs count from zero."""
        is_later = task > 0 and stage == 0 and self.later_learning_rate is not None
        weights = (self.later_learning_rate or 0.0) if is_later else self.learning_rate
        others = (self.head_learning_rate, self.norm_learning_rate)
        rates = Rates(weights, *(weights if rate is None else rate for rate in others))
        divisions = plateaus + sum(epoch >= milestone for milestone in self.milestones)
        return jax.tree.map(lambda rate: rate / self.divisor**divisions, rates)


class Plateau(NamedTuple):
    """Tracks the validation loss of a stage, to lower the rates when it stops falling.

    Attributes:
        lowest: The lowest loss so far.
        best: The method's state and the parameters that had it.
        waited: The epochs since then, or since the last plateau.
        plateaus: How often the patience has run out.
    """

    lowest: float = math.inf
    best: Any = None
    waited: int = 0
    plateaus: int = 0

    def after(self, loss: float, candidate: Any, *, patience: int) -> "Plateau":
        """Returns the tracker after one more epoch."""
        if loss < self.lowest:
            return Plateau(loss, candidate, 0, self.plateaus)
        has_ended, waited = divmod(self.waited + 1, patience)
        return self._replace(waited=waited, plateaus=self.plateaus + has_ended)
