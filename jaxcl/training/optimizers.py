"""Builds the optax optimizer of a schedule, at learning rates that change without compiling."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

from jaxcl._utils.pytrees import PyTree, leaves_by_path, replace_leaves
from jaxcl.transforms.constraint import with_extra_args

OptimizerFn = Callable[[Any], optax.GradientTransformation]

# What each named optimizer does before the learning rate is applied.
NAMED_OPTIMIZERS = {
    "sgd": optax.identity(),
    "momentum": optax.trace(decay=0.9),
    "adam": optax.scale_by_adam(),
    "adamw": optax.scale_by_adam(),
}


class Rates(NamedTuple):
    """The learning rates of heads, of norm layers, and of all other weights."""

    weights: float
    heads: float
    norms: float


def parameter_group(path: str) -> str:
    """Returns "heads" or "norms" for a name like lm_head or BatchNorm_0, and else "weights"."""
    groups = (g for g in ("heads", "norms") if re.search(rf"{g}?_?\d*(/|$)", path, re.IGNORECASE))
    return next(groups, "weights")


def _map_paths(function: Callable[[str], Any]) -> Callable[[PyTree], PyTree]:
    return lambda tree: replace_leaves(tree, {p: function(p) for p in leaves_by_path(tree)})


class OptimizerSettings(NamedTuple):
    """Optimizer settings other than the learning rates. `Schedule` describes the first two.

    Attributes:
        separate_groups: The groups of parameters, "heads" or "norms", with a rate of their own.
    """

    optimizer: str | OptimizerFn = "sgd"
    weight_decay: float = 0.0
    separate_groups: tuple[str, ...] = ()

    @property
    def is_plain_sgd(self) -> bool:
        """Whether an update is just a multiple of the gradient."""
        return self.optimizer in ("sgd", optax.sgd) and not self.weight_decay

    def at(self, rates: Rates) -> optax.GradientTransformation:
        """Returns the optimizer at these rates, which may be traced."""
        decay = optax.identity()
        if self.weight_decay:
            is_decayed = _map_paths(lambda path: parameter_group(path) != "heads")
            decay = optax.add_decayed_weights(self.weight_decay, mask=is_decayed)
        if not isinstance(self.optimizer, str):
            return optax.chain(decay, _with_current_rates(self._by_group(self.optimizer, rates)))
        direction = NAMED_OPTIMIZERS[self.optimizer]
        parts = (direction, decay) if self.optimizer == "adamw" else (decay, direction)
        return optax.chain(*parts, self._by_group(optax.scale_by_learning_rate, rates))

    def _by_group(self, make: OptimizerFn, rates: Rates) -> optax.GradientTransformationExtraArgs:
        groups = ("weights", *self.separate_groups)
        optimizers = {group: with_extra_args(make(getattr(rates, group))) for group in groups}
        if not self.separate_groups:
            return optimizers["weights"]
        labels = _map_paths(lambda p: g if (g := parameter_group(p)) in groups else "weights")
        return optax.partition(optimizers, labels)


def _with_current_rates(
    optimizer: optax.GradientTransformationExtraArgs,
) -> optax.GradientTransformationExtraArgs:
    """Refreshes the rates that `optax.inject_hyperparams` would read from an older state."""

    def is_injected(node: Any) -> bool:
        return isinstance(node, optax.InjectStatefulHyperparamsState)

    def refresh(old: Any, new: Any) -> Any:
        return old._replace(hyperparams=new.hyperparams) if is_injected(old) else old

    def update(updates: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
        state = jax.tree.map(refresh, state, optimizer.init(updates), is_leaf=is_injected)
        return optimizer.update(updates, state, params, **extra)

    return optax.GradientTransformationExtraArgs(optimizer.init, update)
