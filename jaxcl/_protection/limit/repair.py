"""Brings finished parameters back within a limit on forgetting."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl._protection.limit.curvature import Curvature
from jaxcl._protection.limit.estimate import (
    changes_from,
    estimate,
    excess,
    frozen_changes,
    protected_leaves,
)
from jaxcl._protection.limit.measured import Limits, MeasuredLimit, Probes, read_limit
from jaxcl._tracing.traceable import traceable_model
from jaxcl._utils.checks import some_of
from jaxcl._utils.eager import eager_check
from jaxcl._utils.pytrees import PyTree, replace_leaves
from jaxcl._utils.selectors import Selector, selected
from jaxcl.errors import InputError

# The search bisects this many decades of the estimate, down to about one percent.
_DECADES, _BISECTIONS = 10, 11
# Another program rounds differently, and must still find the result within the limit.
_MOST_USED = 0.999


def project_params(
    curvature: Curvature,
    params: PyTree,
    *,
    max_kl: Limits | None = None,
    probe: Probes | None = None,
    max_estimated_kl: Array | float | None = None,
    free: Selector = None,
) -> PyTree:
    """Returns the parameters nearest to `params` that are within a limit on forgetting.

    In the eigenvectors of a layer's factors, its change Z becomes Z / (1 + νΛ), with one ν ≥ 0 for
    the whole model. With a probe, a dozen measurements find the least ν that meets `max_kl`.
    Frozen parameters return to their reference values. This can repair a finished fine-tune,
    although `limit_forgetting` learns more within the same limit.

    Args:
        curvature: From `collect_curvature`.
        params: Later parameters of the same model. They are not changed in place.
        max_kl: The limit on the divergence that `probe` measures, as in `limit_forgetting`.
        probe: From `collect_probe`, or a list of several.
        max_estimated_kl: The limit on `predicted_kl`, in place of those two.
        free: Parameters to leave as they are, as in `predicted_kl`.

    Raises:
        InputError: If a parameter that `layers=` left out has changed. Under `jit` the result is
            NaN instead.
    """
    measured = read_limit(curvature, max_kl, probe, max_estimated_kl)
    rebuild, arrays = traceable_model(lambda model, _: model, params)
    limited, frozen = protected_leaves(curvature, arrays, free=free)
    left_out = {path: frozen.pop(path) for path in curvature.checksums if path in frozen}
    changed = frozen_changes(curvature, {}, left_out)
    _check_repairable(changed)
    # A copy, so that a step that donates the result does not delete the reference.
    restored = {p: jnp.array(curvature.reference[p], frozen[p].dtype) for p in frozen}
    if measured is None:
        values = _project(curvature, limited, max_estimated_kl)
    else:
        measured.check_start(curvature, selected("free", free, arrays))
        values = _search(measured.covering(curvature), limited, restored | left_out, measured)
    is_beyond_repair = jnp.any(jnp.array([*changed.values()]))
    values = {path: jnp.where(is_beyond_repair, jnp.nan, value) for path, value in values.items()}
    return rebuild(replace_leaves(arrays, values | restored), None)


@jax.jit
def _project(curvature: Curvature, limited: Mapping[str, Array], bound: Array) -> dict[str, Array]:
    leaves = curvature.layout.by_path
    values = {
        path: jnp.where(curvature.is_frozen(leaves[path]), curvature.reference[path], value)
        for path, value in limited.items()
    }
    removed, _ = excess(curvature, changes_from(curvature, values), bound)
    return {p: (value - removed.get(p, 0)).astype(limited[p].dtype) for p, value in values.items()}


@jax.jit
def _search(
    curvature: Curvature,
    limited: Mapping[str, Array],
    others: Mapping[str, Array],
    limit: MeasuredLimit,
) -> dict[str, Array]:
    """Returns the loosest projection that was measured within the limit, or else the reference."""
    # The first trial lies above the estimate, and so tries the parameters as they are.
    largest = 2 * estimate(curvature, changes_from(curvature, limited)) + jnp.min(limit.max_kl)

    def bisect(index: Array, carry: tuple[Array, dict[str, Array]]) -> tuple[Array, PyTree]:
        decades, best = carry
        values = _project(curvature, limited, largest * 10**-decades)
        is_within = limit.share_used(limit.measure({**others, **values})) <= _MOST_USED
        step = jnp.where(is_within, -1, 1) * _DECADES / 2.0 ** (index + 1)
        best = {path: jnp.where(is_within, values[path], best[path]) for path in best}
        return jnp.maximum(decades + step, 0).astype(jnp.float32), best

    start = {path: curvature.reference[path].astype(x.dtype) for path, x in limited.items()}
    return jax.lax.fori_loop(0, _BISECTIONS + 1, bisect, (jnp.float32(0), start))[1]


@eager_check
def _check_repairable(changed: Mapping[str, Array]) -> None:
    if paths := [path for path, flag in changed.items() if np.asarray(flag)]:
        raise InputError(
            f"{some_of(paths)} have changed, but layers= left them out, so the curvature has no "
            "copy to restore. Put their old values back, or collect without layers=."
        )
