"""How a task is trained: the optimizer, its rates, and when to stop."""

import dataclasses
import math
import re
from typing import Any, NamedTuple

import jax
import optax

from jaxcl._utils.checks import check_choice, check_count, check_interval
from jaxcl._utils.pytrees import PyTree, leaves_by_path, replace_leaves


def _is_in(kind: str, path: str) -> bool:
    """Whether a name in the path ends in `kind` and a number, as lm_head and BatchNorm_0 do."""
    return bool(re.search(rf"{kind}s?_?\d*(/|$)", path, re.IGNORECASE))


class Rates(NamedTuple):
    """The learning rates of heads, of norm layers, and of all other weights."""

    weights: float
    heads: float
    norms: float

    def of(self, path: str) -> float:
        """The rate of one parameter."""
        if _is_in("head", path):
            return self.heads
        return self.norms if _is_in("norm", path) else self.weights


class Descent(NamedTuple):
    """An optimizer but for its rates, which may change without compiling the step again."""

    optimizer: str = "sgd"
    weight_decay: float = 0.0

    def at(self, rates: Rates) -> optax.GradientTransformation:
        """The optimizer. The decay is added to the gradient, and spares the heads."""

        def by_path(tree: PyTree, function: Any) -> PyTree:
            leaves = leaves_by_path(tree)
            return replace_leaves(tree, {path: function(path, leaves[path]) for path in leaves})

        def decay(gradients: PyTree, params: PyTree) -> PyTree:
            pulls = by_path(
                params, lambda path, w: (not _is_in("head", path)) * self.weight_decay * w
            )
            return optax.tree.add(gradients, pulls)

        def scale(updates: PyTree, _: PyTree) -> PyTree:
            return by_path(updates, lambda path, update: -rates.of(path) * update)

        return optax.chain(
            optax.stateless(decay) if self.weight_decay else optax.identity(),
            optax.scale_by_adam() if self.optimizer == "adam" else optax.identity(),
            optax.stateless(scale),
        )


PLAIN_SGD = Descent()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule:
    """How each task is trained. A method with several stages repeats it for each.

    Attributes:
        epochs: The most epochs.
        batch_size: The size of a training batch. A last, short one is kept.
        learning_rate: The rate of the weights.
        later_learning_rate: Their rate in the first stage of each later task, if it differs.
        head_learning_rate: The rate of the heads, if it differs: the parameters under a name that
            ends in "head", in any case, with or without a number.
        norm_learning_rate: Likewise for "norm", as in `BatchNorm_0`.
        optimizer: "sgd" or "adam". It starts afresh in each stage.
        weight_decay: Added to the gradients of all but the heads.
        milestones: The numbers of epochs after which all rates are divided by `divisor`.
        patience: If positive, the rates are also divided after so many epochs without a new lowest
            validation loss, and a stage ends with the parameters that had the lowest.
        divisor: What the rates are divided by.
        min_learning_rate: A stage ends once the weights' rate is below this.
        evaluation_batch_size: The size of the shuffled batches for validation and test. It matters
            to a model that normalises by its batch.
    """

    epochs: int
    batch_size: int
    learning_rate: float
    later_learning_rate: float | None = None
    head_learning_rate: float | None = None
    norm_learning_rate: float | None = None
    optimizer: str = "sgd"
    weight_decay: float = 0.0
    milestones: tuple[int, ...] = ()
    patience: int = 0
    divisor: float = 2.0
    min_learning_rate: float = 0.0
    evaluation_batch_size: int = 2000

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size", "evaluation_batch_size"):
            check_count(name, getattr(self, name))
        check_interval("learning_rate", self.learning_rate, "(0, inf)")
        for name in ("later_learning_rate", "head_learning_rate", "norm_learning_rate"):
            if getattr(self, name) is not None:
                check_interval(name, getattr(self, name), "[0, inf)")
        check_choice("optimizer", self.optimizer, ("sgd", "adam"))
        check_interval("weight_decay", self.weight_decay, "[0, inf)")
        for milestone in self.milestones:
            check_count("milestones", milestone)
        check_count("patience", self.patience, minimum=0)
        check_interval("divisor", self.divisor, "[1, inf)")
        check_interval("min_learning_rate", self.min_learning_rate, "[0, inf)")

    def check_suits(self, params: PyTree) -> None:
        """Raises if a rate is set for parameters that the model does not have."""
        for kind, rate in (("head", self.head_learning_rate), ("norm", self.norm_learning_rate)):
            if rate is not None and not any(_is_in(kind, path) for path in leaves_by_path(params)):
                raise ValueError(
                    f'{kind}_learning_rate is set, but no layer\'s name ends in "{kind}".'
                )

    @property
    def descent(self) -> Descent:
        """The optimizer but for its rates."""
        return Descent(self.optimizer, self.weight_decay)

    def rates(self, *, task: int, stage: int, epoch: int, plateaus: int = 0) -> Rates:
        """The rates of an epoch, with everything counted from zero."""
        is_later = task > 0 and stage == 0 and self.later_learning_rate is not None
        weights = (self.later_learning_rate or 0.0) if is_later else self.learning_rate
        others = (self.head_learning_rate, self.norm_learning_rate)
        rates = Rates(weights, *(weights if rate is None else rate for rate in others))
        divisions = plateaus + sum(epoch >= milestone for milestone in self.milestones)
        return jax.tree.map(lambda rate: rate / self.divisor**divisions, rates)


class Plateau(NamedTuple):
    """Watches the validation loss.

    Attributes:
        lowest: The lowest so far.
        best: What was kept with it.
        waited: The epochs since then, or since the last plateau.
        plateaus: How often the patience has run out.
    """

    lowest: float = math.inf
    best: Any = None
    waited: int = 0
    plateaus: int = 0

    def after(self, loss: float, candidate: Any, *, patience: int) -> "Plateau":
        """Takes note of one more epoch."""
        if loss < self.lowest:
            return Plateau(loss, candidate, 0, self.plateaus)
        has_ended, waited = divmod(self.waited + 1, patience)
        return self._replace(waited=waited, plateaus=self.plateaus + has_ended)
