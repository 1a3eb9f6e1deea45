"""A limit on the KL divergence that probes measure, and the options that state either limit."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl._protection.limit.curvature import Curvature
from jaxcl._protection.limit.probe import Probe
from jaxcl._tracing.layout import Layout, Policy
from jaxcl._tracing.roles import Role
from jaxcl._utils.checks import check_interval, check_type, option_values, some_of
from jaxcl._utils.eager import eager_check, is_traced
from jaxcl.errors import InputError

Probes = Probe | Sequence[Probe]
Limits = Array | float | Sequence[Array | float]


class MeasuredLimit(NamedTuple):
    """Probes that state their likelihood, and the limit (probes,) on the divergence of each."""

    probes: list[Probe]
    max_kl: Array

    def measure(self, weights: Mapping[str, Array]) -> Array:
        """Returns each probe's divergence, given the values {path: θ} of some parameters."""
        return jnp.stack([probe.divergence(weights) for probe in self.probes])

    def share_used(self, divergences: Array) -> Array:
        """Returns the largest share of its limit that a probe uses. NaN counts as too much."""
        return jnp.nan_to_num(jnp.max(divergences / self.max_kl), nan=jnp.inf)

    def covering(self, curvature: Curvature) -> Curvature:
        """Leaves nothing free that the probes see, such as new outputs or a table's rows."""
        leaves = (dataclasses.replace(leaf, old_shape=None) for leaf in curvature.layout.leaves)
        lookups = dict(curvature.lookups)
        for probe in self.probes:
            lookups = {
                path: rows | probe.lookups.get(path, False) for path, rows in lookups.items()
            }
        return curvature.replace(lookups=lookups, layout=Layout(tuple(leaves)))

    def check_start(self, curvature: Curvature, free: set[str]) -> None:
        """Raises unless going back to the curvature's parameters would meet the limit."""
        used = {x.path for probe in self.probes for x in probe.layout.leaves if x.policy}
        if paths := sorted(used & free):
            raise InputError(
                f"free= names {some_of(paths)}, which change the probe's predictions, so max_kl "
                "could not be kept. To train them within the limit, collect them with diagonal=."
            )
        for probe in self.probes:
            probe.check_logits()
        _check_room(jax.jit(MeasuredLimit.measure)(self, curvature.reference), self.max_kl)


def read_limit(
    curvature: Curvature, max_kl: Limits | None, probe: Probes | None, max_estimated_kl: Any
) -> MeasuredLimit | None:
    """Checks the options that state a limit, and returns it unless it is on the estimate."""
    check_type("curvature", curvature, Curvature, "collect_curvature")
    is_measured = max_estimated_kl is None
    if not (max_kl is not None) == (probe is not None) == is_measured:
        raise InputError(
            "State the limit in one of two forms. max_kl= with probe=jaxcl.collect_probe(...) is "
            "measured on held-out old inputs. max_estimated_kl= alone keeps no old input, and "
            "bounds an estimate."
        )
    limits = option_values(max_kl) if is_measured else [max_estimated_kl]
    for limit in limits:
        if not is_traced(limit):
            check_interval("max_kl" if is_measured else "max_estimated_kl", limit, "(0, inf)")
    if not is_measured:
        return None
    probes: list[Any] = list(probe) if isinstance(probe, Sequence) else [probe]
    if not probes or len(limits) not in (1, len(probes)):
        raise InputError(f"There are {len(probes)} probes, but max_kl has {len(limits)} values.")
    probes = [_matched(one, curvature) for one in probes]
    return MeasuredLimit(probes, jnp.broadcast_to(jnp.array(limits, jnp.float32), len(probes)))


def _matched(probe: Probe, curvature: Curvature) -> Probe:
    """Returns a probe with its likelihood, and raises if it is not of the curvature's model."""
    check_type("probe", probe, Probe, "collect_probe")
    known = {leaf.path: leaf.shape for leaf in curvature.layout.leaves if leaf.policy}
    used = {leaf.path: leaf.shape for leaf in probe.layout.leaves if leaf.policy != Policy.FREE}
    unseen = [
        x.up.path for x in curvature.adapters if x.host.path in used and x.up.path not in used
    ]
    # After a later task, only their role tells an adapter's factors from a new head.
    factors = [x.path for x in curvature.layout.leaves if x.role == Role.LIMITED_FACTOR]
    unseen += [path for path in factors if path not in probe.layout.by_path]
    if paths := [path for path in used if known.get(path) != used[path]] + unseen:
        raise InputError(
            f"The probe and the curvature are of different models, as {some_of(paths)} show. "
            "Collect the probe after any extend_protection, with the model that will be trained. "
            "Its apply_fn must return all classes of an old task's head, and no new head."
        )
    if (likelihood := probe.likelihood or curvature.likelihood) is None:
        raise InputError(
            "This curvature does not say how to read the outputs, because an earlier jaxcl saved "
            "it or its tasks differ in that. Pass likelihood= to collect_probe."
        )
    return probe.replace(likelihood=likelihood)


@eager_check
def _check_room(divergences: Array, max_kl: Array) -> None:
    if not jnp.all(divergences < max_kl):
        raise InputError(
            f"At the curvature's own parameters, the probes already measure {divergences}, and "
            f"max_kl is {max_kl}. Collect them with those parameters, raise max_kl, or end the "
            "last task with jaxcl.project_params at a lower limit."
        )
