"""Puts jaxcl's output heads on a Linen or NNX network of the user's own."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

import flax.linen as nn
import jax
from flax import errors, nnx
from jax import Array

from jaxcl._networks.layers import apply_head
from jaxcl.errors import InputError, JaxclWarning

# Makes the user's module. None stands for one of jaxcl's networks.
NetworkFactory = Callable[..., Any] | None
# The parameters of a network's factory that jaxcl fills in, and that are not options.
SUPPLIED = ("input_shape", "rngs")
# The usual names of a module's mode, each with its value in training.
_MODES = {
    **dict.fromkeys(("train", "training", "is_train", "is_training"), True),
    **dict.fromkeys(("deterministic", "use_running_average"), False),
}


@dataclasses.dataclass(frozen=True, eq=False)
class Body:
    """The user's module. It is hashed by identity, since its fields need not be hashable."""

    module: nn.Module


def _modes(names: Collection[str], *, train: bool) -> dict[str, bool]:
    return {name: _MODES[name] == train for name in _MODES if name in names}


def _call(module: Any, inputs: Array, *, train: bool) -> Any:
    """Calls a module, and gives it the mode under whichever usual name it takes."""
    return module(inputs, **_modes(inspect.signature(module.__call__).parameters, train=train))


def _warn_of_an_unknown_mode(module: Any) -> None:
    """Warns of a switch that may be the module's mode, if it takes the mode under no usual name."""
    parameters = inspect.signature(module.__call__).parameters
    switches = [name for name, p in parameters.items() if isinstance(p.default, bool)]
    if switches and not parameters.keys() & _MODES.keys():
        JaxclWarning.emit(
            f"jaxcl never changes `{switches[0]}` of {type(module).__name__}. If that is the mode "
            "of its dropout or batch norm, give __call__ a parameter `train` instead."
        )


class _FromNNX(nn.Module):
    factory: Callable[..., nnx.Module]

    @nn.compact
    def __call__(self, inputs: Array, train: bool) -> Array:
        stream = "params" if self.is_initializing() else "dropout"
        key = self.make_rng(stream) if self.has_rng(stream) else jax.random.key(0)

        def build() -> nnx.Module:
            module = self.factory(rngs=nnx.Rngs(key))
            if not isinstance(module, nnx.Module):
                raise InputError("A network's factory that takes rngs must return an NNX module.")
            if self.is_initializing():
                _warn_of_an_unknown_mode(module)
            (module.train if train else module.eval)()
            return module

        bridge = nnx.bridge.ToLinen(build, skip_rng=True, metadata_fn=None, name="nnx")
        return bridge(inputs, nnx_method=functools.partial(_call, train=train))


def parameters_of(factory: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Returns the parameters of a factory, which for an NNX class its metaclass would hide."""
    kind: Any = factory.func if isinstance(factory, functools.partial) else factory
    if inspect.isclass(kind) and issubclass(kind, nnx.Module):
        keywords = getattr(factory, "keywords", {})
        factory = functools.partial(kind.__init__, None, **keywords)
    is_linen = inspect.isclass(kind) and issubclass(kind, nn.Module)
    of_flax = ("parent", "name") if is_linen else ()
    return {
        name: p for name, p in inspect.signature(factory).parameters.items() if name not in of_flax
    }


def make_body(factory: Callable[..., Any], input_shape: tuple[int, ...]) -> Body:
    """Calls the user's factory, with `input_shape` and NNX's `rngs` if it has such parameters."""
    if isinstance(factory, nn.Module | nnx.Module):
        raise InputError("The network must be a module's class, or a function that makes a module.")
    parameters = parameters_of(factory)
    if "input_shape" in parameters:
        factory = functools.partial(factory, input_shape=input_shape)
    if "rngs" in parameters:
        return Body(_FromNNX(factory))
    if not isinstance(module := factory(), nn.Module):
        raise InputError(
            f"The network's factory returned a {type(module).__name__}. It must return a Linen "
            "module, or take rngs and return an NNX module."
        )
    _warn_of_an_unknown_mode(module)
    return Body(module)


class CustomNetwork(nn.Module):
    """The user's module, whose outputs are flattened, under a shared head or one for each task.

    Attributes:
        tasks: The number of heads, if each task has one.
        classes: The number of outputs of a head.
        body: The user's module. A checkpoint stores None, so that loading it runs no code.
    """

    tasks: int
    classes: int
    body: Body | None

    @nn.compact
    def __call__(self, x: Array, task: Array | None = None) -> Array:
        """Maps inputs (batch, ...) to logits (batch, classes)."""
        assert self.body is not None
        # One flag sets the mode of dropout and batch norm, and frozen statistics must not move.
        is_frozen = "batch_stats" in self.variables and not self.is_mutable_collection(
            "batch_stats"
        )
        module, train = self.body.module, self.has_rng("dropout") and not is_frozen
        # Linen refuses a mode that is given both as a field and as an argument.
        has_argument = inspect.signature(module.__call__).parameters.keys() & _MODES.keys()
        fields = {} if has_argument else _modes(vars(module), train=train)
        module = module.copy(parent=self, name="body", **fields)
        try:
            features = _call(module, x, train=train)
        except (errors.ModifyScopeVariableError, errors.InvalidRngError) as error:
            if train:
                raise InputError(f'The network may change only "batch_stats". {error}') from error
            raise InputError(
                "The network updates its statistics or draws random numbers in evaluation. Give "
                "its __call__ a parameter `train`, and use that for batch norm and dropout."
            ) from error
        if getattr(features, "ndim", 0) < 2 or len(features) != len(x):
            raise InputError(
                f"The network must map inputs {x.shape} to one array of features ({len(x)}, ...), "
                f"but gave {jax.tree.map(jax.numpy.shape, features)}."
            )
        return apply_head(features.reshape(len(x), -1), task, self.tasks, self.classes)
