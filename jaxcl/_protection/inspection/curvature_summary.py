"""Describes what a limit on forgetting does to each parameter, for `summary`."""

from typing import NamedTuple

import numpy as np

from jaxcl._protection.limit.curvature import Curvature
from jaxcl._protection.overrides import resolve_policies
from jaxcl._tracing.layout import Leaf, Policy
from jaxcl._tracing.traceable import parameter_arrays
from jaxcl._utils.checks import some_of
from jaxcl._utils.pytrees import PyTree, leaves_by_path, tree_nbytes
from jaxcl._utils.selectors import Selector, selected
from jaxcl.errors import InputError

_BLIND = "shows no curvature"


class Cells(NamedTuple):
    """One parameter's row of the table."""

    shape: str
    policy: str
    eigenvectors: str
    reason: str


def _cells(curvature: Curvature, leaf: Leaf) -> Cells:
    shape, path = "×".join(map(str, leaf.shape)), leaf.path
    if leaf.policy != Policy.PROJECTED:
        return Cells(shape, leaf.policy.name.lower(), "", leaf.reason)
    if path in curvature.lookups:
        read = np.count_nonzero(curvature.lookups[path])
        return Cells(shape, f"{read} of {leaf.table_rows} rows frozen", "", leaf.reason)
    blind = np.asarray(curvature.blind[path])
    if blind.all():
        return Cells(shape, "frozen", "", _BLIND)
    factors = curvature.layers[path][:2] if path in curvature.layers else ()
    kept = ", ".join(f"{f.vectors.shape[-1]} of {f.vectors.shape[-2]}" for f in factors)
    if blind.any():
        return Cells(shape, f"{blind.sum()} of {blind.size} groups frozen", kept, _BLIND)
    return Cells(shape, "limited", kept, leaf.reason)


def describe_curvature(
    curvature: Curvature, params: PyTree, *, free: Selector, frozen: Selector
) -> tuple[list[str], dict[str, Cells]]:
    """Returns the sentences that come before the table, and each parameter's row by its path."""
    leaves = curvature.layout.by_path
    used = {path for path, leaf in leaves.items() if leaf.policy != Policy.FREE}
    freed: set[str] = set()
    if params is not None:
        params = parameter_arrays(params)
        policies = resolve_policies(curvature.layout, params, free=free, frozen=frozen)
        values, freed = leaves_by_path(params), selected("free", free, params)
        for name, paths in (("free", freed), ("frozen", selected("frozen", frozen, params))):
            for path in sorted(paths & values.keys()):
                reason = f"is named in {name}="
                leaves[path] = Leaf(path, np.shape(values[path]), policies[path], reason)
    elif free is not None or frozen is not None:
        raise InputError("free= and frozen= select among params, so pass those too.")
    cells = {path: _cells(curvature, leaf) for path, leaf in leaves.items()}

    sentences = []
    if exposed := sorted(freed & used):
        sentences.append(f"Old tasks use {some_of(exposed)}, which free= leaves unprotected.")
    if blind := [path for path, row in cells.items() if row.reason == _BLIND]:
        sentences.append(
            f"The limit cannot bound a change of {some_of(blind)}, so they are frozen."
        )
    sentences.append(
        f"The curvature covers {int(curvature.task_count)} task(s), through at most "
        f"{int(curvature.depth)} layer(s) each. It holds {curvature.nbytes:,} bytes, of which "
        f"{tree_nbytes(curvature.reference):,} are the reference parameters."
    )
    return sentences, cells
