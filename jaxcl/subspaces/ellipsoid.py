"""Projects a point onto an ellipsoid, in the coordinates of the ellipsoid's axes."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl.subspaces.linalg import divide_or_zero

# A fixed number, because a GPU needs the host to end a loop of unknown length.
_NEWTON_STEPS = 12


def quadratic_form(eigenvalues: Mapping[str, Array], energies: Mapping[str, Array]) -> Array:
    """Returns Σ Λ Z², for eigenvalues Λ and squared coordinates Z² in blocks of any shapes."""
    return sum((jnp.sum(eigenvalues[name] * energies[name]) for name in energies), jnp.float32(0))


def kept_fractions(
    eigenvalues: Mapping[str, Array], energies: Mapping[str, Array], bound: Array | float
) -> dict[str, Array]:
    """Returns the factors that take the coordinates Z to the nearest point with Σ Λ Z² ≤ `bound`.

    They are 1 / (1 + νΛ), for the least ν ≥ 0 that meets the bound. As in a trust-region step, the
    form's inverse square root is concave and nearly linear in ν, so Newton's method rises to ν.
    """

    def at(multiplier: Array) -> tuple[dict[str, Array], dict[str, Array]]:
        kept = {name: 1 / (1 + multiplier * eigenvalues[name]) for name in energies}
        return kept, {name: energies[name] * kept[name] * kept[name] for name in energies}

    def newton_step(_: int, multiplier: Array) -> Array:
        kept, left = at(multiplier)
        value = quadratic_form(eigenvalues, left)
        weights = {name: eigenvalues[name] * kept[name] for name in left}
        # Dividing first keeps the slope from underflowing under a very small bound.
        shares = {name: divide_or_zero(eigenvalues[name] * left[name], value) for name in left}
        excess = jnp.maximum(jnp.sqrt(value / bound) - 1, 0)
        return multiplier + divide_or_zero(excess, quadratic_form(weights, shares))

    kept, left = at(jax.lax.fori_loop(0, _NEWTON_STEPS, newton_step, jnp.float32(0)))
    # Newton's method ends just outside, so the last bit of the way is a plain scaling.
    value = quadratic_form(eigenvalues, left)
    scale = jnp.where(value <= bound, 1, jnp.sqrt(bound / value))  # On a GPU, x / x may not be 1.
    return {name: scale * fractions for name, fractions in kept.items()}
