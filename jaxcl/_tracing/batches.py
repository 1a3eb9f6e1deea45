"""Converts a batch, as a data loader gives it, into a tree that JAX can trace."""

import numbers
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NoReturn

import jax
import numpy as np

from jaxcl._tracing.model import ApplyFn
from jaxcl._tracing.padding import MaskFn
from jaxcl._tracing.traceable import restore_static_leaves, traceable_inputs
from jaxcl._utils.checks import check_unmasked
from jaxcl._utils.pytrees import PyTree

_Conversion = Callable[[Any], Any]
_SCALARS = numbers.Number | np.bool_


class _Unread:
    """Stands in for a field that the model has not read so far. Any use of it raises."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "apply_fn reads a field of this batch that is not an array, and that it did not read "
            "in the first batch. Make that field an array of numbers."
        )

    __array__ = __bool__ = __contains__ = __eq__ = __getitem__ = __iter__ = __len__ = _refuse
    __str__ = _refuse
    __hash__ = object.__hash__


_UNREAD = _Unread()


class _Fields(dict[Any, Any]):
    """A batch that was another kind of mapping, whose fields may be read as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


jax.tree_util.register_pytree_node(
    _Fields,
    lambda fields: (list(fields.values()), tuple(fields)),
    lambda names, values: _Fields(zip(names, values, strict=True)),
)


def _is_plain_data(node: Any) -> bool:
    """Returns whether a node is a list or tuple of numbers or text, which may be nested."""
    return (
        type(node) in (list, tuple)
        and bool(node)
        and all(isinstance(item, _SCALARS | str | bytes) or _is_plain_data(item) for item in node)
    )


def _standardize(node: Any) -> Any:
    """Turns other libraries' mappings and arrays into dictionaries and NumPy arrays."""
    if isinstance(node, Mapping):
        return jax.tree.map(_standardize, _Fields(node), is_leaf=_is_plain_data)
    check_unmasked("A batch", node)
    is_foreign = hasattr(node, "__array__") and not isinstance(node, jax.Array | np.generic)
    return np.asarray(node) if is_foreign else node


def _is_numeric(array: np.ndarray) -> bool:
    return jax.dtypes.issubdtype(array.dtype, np.number) or array.dtype == bool


def _is_open_field(node: Any) -> bool:
    """Returns whether how to pass a field depends on how the model uses it."""
    if isinstance(node, np.ndarray | np.generic):
        return node.dtype.kind in "OSUTMm"
    return _is_plain_data(node) or not isinstance(node, Hashable | jax.Array | jax.ShapeDtypeStruct)


def _as_numbers(field: Any) -> np.ndarray:
    array = np.asarray(field)
    if not _is_numeric(array):
        raise TypeError(f"A field that held numbers in the first batch now holds {array.dtype}.")
    return array


def _as_python(field: Any) -> Any:
    value = field.tolist() if isinstance(field, np.ndarray | np.generic) else field
    if not all(isinstance(leaf, Hashable) for leaf in jax.tree.leaves(value)):
        raise TypeError(
            f"JAX cannot trace the {type(field).__name__} in this batch. Pass a dictionary of "
            "arrays, or register the class as a pytree."
        )
    return value


def _left_out(field: Any) -> _Unread:
    return _UNREAD


class BatchConverter:
    """Converts one loader's batches, so that the model is compiled once for each shape.

    Mappings become dictionaries, and other libraries' arrays become NumPy's. For text and Python
    lists, the first batch shows what the model needs: a field that it never reads is left out, a
    list of numbers becomes an array if the model can take one, and anything else stays as it is.
    """

    def __init__(self, apply_fn: ApplyFn, params: PyTree, input_mask: MaskFn | None = None) -> None:
        """Takes a `traceable_model` and any padding mask, which are traced and never run."""
        self._apply_fn, self._params, self._input_mask = apply_fn, params, input_mask
        self._conversions: dict[Hashable, list[_Conversion]] = {}

    def __call__(self, batch: PyTree) -> PyTree:
        """Returns the batch as `traceable_inputs` does."""
        batch = jax.tree.map(_standardize, batch, is_leaf=_is_plain_data)
        fields, structure = jax.tree.flatten(batch, is_leaf=_is_plain_data)
        places = tuple(i for i, field in enumerate(fields) if _is_open_field(field))

        def converted(conversions: list[_Conversion]) -> PyTree:
            new = {i: convert(fields[i]) for i, convert in zip(places, conversions, strict=True)}
            return traceable_inputs(
                jax.tree.unflatten(structure, [new.get(*f) for f in enumerate(fields)])
            )

        def works(conversions: list[_Conversion]) -> bool:
            return self.accepts(lambda: converted(conversions))

        if (structure, places) not in self._conversions:
            self._conversions[structure, places] = _choose([fields[i] for i in places], works)
        return converted(self._conversions[structure, places])

    def accepts(self, make_inputs: Callable[[], PyTree]) -> bool:
        """Returns whether the model can be traced on what `make_inputs()` returns."""

        def read(params: PyTree, inputs: PyTree) -> PyTree:
            inputs = restore_static_leaves(inputs)
            return self._apply_fn(params, inputs), self._input_mask and self._input_mask(inputs)

        try:
            jax.eval_shape(read, self._params, make_inputs())
        except Exception:  # A model may raise anything for inputs that it does not expect.
            return False
        return True


def _choose(fields: list[Any], works: Callable[[list[_Conversion]], bool]) -> list[_Conversion]:
    """Returns for each field the first of the three conversions with which the model `works`."""

    def is_numbers(field: Any) -> bool:
        leaves = jax.tree.leaves(field)
        is_numeric = all(isinstance(leaf, _SCALARS) for leaf in leaves)
        return is_numeric and np.array(field, object).size == len(leaves)  # Ragged ones are not.

    def first_choice(field: Any) -> _Conversion:
        if type(field) is tuple and all(isinstance(item, int) for item in field):
            return _as_python  # It is more likely a shape or an index than data.
        return _as_numbers if is_numbers(field) else _left_out

    arrays = list(map(first_choice, fields))
    unchanged: list[_Conversion] = [_as_python] * len(fields)
    chosen = arrays if not fields or works(arrays) else unchanged
    for index, as_array in enumerate(arrays):
        for conversion in dict.fromkeys((_left_out, as_array)):
            trial = [*chosen[:index], conversion, *chosen[index + 1 :]]
            if trial == chosen or works(trial):
                chosen = trial
                break
    return chosen
