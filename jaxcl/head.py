"""A classifier on fixed features that keeps only sums, and so forgets nothing.

It keeps each class's count n and mean μ, and the pooled within-class scatter
S = Σ (x − μ)(x − μ)ᵀ. These pool exactly (Chan et al., 1979), so neither the order of the examples
nor their split into batches matters. Scores are those of linear discriminant analysis with equal
priors, as in Hayes and Kanan, "Lifelong Machine Learning with Deep Streaming Linear Discriminant
Analysis" (2020). Embeddings also get random features, as in McDonnell et al., "RanPAC" (2023), and
are scored by a cosine, which stays fair to a class with few examples.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike

from jaxcl._utils.checks import check_count, check_interval
from jaxcl._utils.eager import is_traced
from jaxcl._utils.hashing import scramble
from jaxcl.errors import InputError
from jaxcl.subspaces.linalg import divide_or_zero, matmul

__all__ = ["Head", "Scorer", "add", "empty", "merge", "relabel", "score", "solve"]

MAX_WIDTH = 4096
_MIN_EMBEDDING_WIDTH = 128
_RANDOM_FEATURES = 2000


class _Sums(NamedTuple):
    means: Array
    scatter: Array


class Head(struct.PyTreeNode):
    """The sums of all examples so far. Row c of an array is class c's.

    Attributes:
        counts: (classes,), the number of examples.
        degrees: The scatter's degrees of freedom: examples minus classes, removed ones included.
        sums: The means (classes, width) and the scatter (width, width) of the features. From a
            width of 128, a second pair holds those of the features with their random expansion.
    """

    counts: Array
    degrees: Array
    sums: tuple[_Sums, ...]

    @property
    def width(self) -> int:
        """The number of features."""
        return len(self.sums[0].scatter)


def empty(width: int) -> Head:
    """Returns a head without classes, for features of this width, which is at most 4,096."""
    check_count("The features' width", width)
    check_interval("The features' width", width, f"[1, {MAX_WIDTH}]")
    widths = [width, width + _RANDOM_FEATURES][: 1 + (width >= _MIN_EMBEDDING_WIDTH)]
    sums = (_Sums(jnp.zeros((0, w), jnp.float32), jnp.zeros((w, w), jnp.float32)) for w in widths)
    return Head(jnp.zeros(0, jnp.int32), jnp.int32(0), tuple(sums))


def _unit(rows: Array) -> Array:
    return divide_or_zero(rows, jnp.linalg.norm(rows, axis=-1, keepdims=True))


def _views(features: ArrayLike, width: int) -> tuple[Array, ...]:
    """Returns the features x and, if they are wide, also [u, |uP| / 2√m] for u = x / ‖x‖.

    P has m columns of random signs. It is part of the stored format, and so must never change.
    """
    if (x := jnp.asarray(features, jnp.float32)).shape[1:] != (width,):
        raise InputError(f"The features must have the shape (n, {width}), got {x.shape}.")
    if width < _MIN_EMBEDDING_WIDTH:
        return (x,)
    bits = scramble(scramble(jnp.arange(1, 1 + width * _RANDOM_FEATURES, dtype=jnp.uint32))) >> 31
    random = jnp.abs(matmul(_unit(x), 2.0 * bits.reshape(width, -1) - 1))
    return x, jnp.concatenate([_unit(x), random / (2 * _RANDOM_FEATURES**0.5)], axis=1)


@functools.partial(jax.jit, static_argnames="classes")
def _pool(head: Head, labels: Array, classes: int) -> Head:
    """Pools the rows that share a label. Their spread around the new mean joins the scatter."""
    weights = jnp.where(labels >= 0, head.counts, 0)
    total = functools.partial(jax.ops.segment_sum, segment_ids=labels, num_segments=classes)
    counts, column = total(weights), weights[:, None].astype(jnp.float32)

    def mean(rows: Array) -> Array:
        return total(jnp.where(column > 0, column * rows, 0)) / jnp.maximum(counts, 1)[:, None]

    def pool(sums: _Sums) -> _Sums:
        means = mean(sums.means)
        means += mean(sums.means - means[labels])  # A second pass removes the first's rounding.
        spread = jnp.where(column > 0, jnp.sqrt(column) * (sums.means - means[labels]), 0)
        spread = jnp.where((labels >= classes).any(), jnp.nan, spread)
        return _Sums(means, sums.scatter + matmul(spread.T, spread))

    degrees = head.degrees + jnp.count_nonzero(weights) - jnp.count_nonzero(counts)
    return Head(counts, degrees.astype(jnp.int32), tuple(map(pool, head.sums)))


def _read_labels(labels: ArrayLike, count: int, classes: int | None) -> tuple[Array, int]:
    """Returns the labels as an array, and the number of classes that they need."""
    known = None if is_traced(labels) else np.asarray(labels)
    array = jnp.asarray(labels)
    if array.shape != (count,) or (count and not jnp.issubdtype(array.dtype, jnp.integer)):
        raise InputError(f"Give {count} whole numbers as labels, not {array.dtype} {array.shape}.")
    needed = None if known is None else int(known.max(initial=0)) + 1
    if (classes := needed if classes is None else classes) is None:
        raise InputError("Under jit the labels cannot size an array. Give classes= as well.")
    check_count("classes", classes, minimum=needed or 1)
    return array.astype(jnp.int32), classes


@functools.partial(jax.jit, static_argnames="classes")
def _add(head: Head, features: Array, labels: Array, classes: int) -> Head:
    """Appends each example as a class of its own, and then pools."""
    views = zip(head.sums, _views(features, head.width), strict=True)
    sums = tuple(_Sums(jnp.concatenate([old.means, x]), old.scatter) for old, x in views)
    longer = Head(jnp.concatenate([head.counts, jnp.ones_like(labels)]), head.degrees, sums)
    return _pool(longer, jnp.concatenate([jnp.arange(len(head.counts)), labels]), classes)


def add(head: Head, features: ArrayLike, labels: ArrayLike, *, classes: int | None = None) -> Head:
    """Returns the head with further examples, of old classes or of new ones.

    Args:
        head: From `empty`, or an earlier result.
        features: (n, width).
        labels: (n,), class indices from 0. A negative one marks padding.
        classes: A bound on these labels, which a later call may raise. It is needed only where
            they are traced, since shapes are static. A label beyond it then gives NaN.
    """
    labels, classes = _read_labels(labels, len(features := jnp.asarray(features)), classes)
    return _add(head, features, labels, max(classes, len(head.counts)))


def relabel(head: Head, labels: ArrayLike, *, classes: int | None = None) -> Head:
    """Gives class c the index `labels[c]`, and joins those that get the same one.

    A negative label removes a class's count and mean. Its variation stays in the scatter, which
    all classes share. `classes` is as in `add`.
    """
    return _pool(head, *_read_labels(labels, len(head.counts), classes))


@jax.jit
def merge(first: Head, second: Head) -> Head:
    """Returns the head of the examples of both. An index must mean the same class in each."""
    if first.width != second.width:
        raise InputError(f"The heads have different widths, {first.width} and {second.width}.")
    sums = tuple(
        _Sums(jnp.concatenate([one.means, other.means]), one.scatter + other.scatter)
        for one, other in zip(first.sums, second.sums, strict=True)
    )
    both = Head(
        jnp.concatenate([first.counts, second.counts]), first.degrees + second.degrees, sums
    )
    sizes = len(first.counts), len(second.counts)
    return _pool(both, jnp.concatenate(list(map(jnp.arange, sizes))), max(sizes))


class _Whitened(NamedTuple):
    """The map z = L⁻¹((x − centre) · scales), and the class means under it."""

    centre: Array
    scales: Array
    cholesky: Array
    means: Array

    def __call__(self, x: Array) -> Array:
        return solve_triangular(self.cholesky, ((x - self.centre) * self.scales).T, lower=True).T


def _whiten(head: Head, sums: _Sums, scales: Array, evidence: Array) -> _Whitened:
    """Whitens by the within-class covariance and an isotropic one, weighted `evidence` to 1."""
    width, is_present = len(sums.scatter), (head.counts > 0)[:, None]
    covariance = sums.scatter * scales * scales[:, None] / jnp.maximum(head.degrees, 1)
    variance = jnp.where(head.degrees > 0, jnp.maximum(jnp.trace(covariance) / width, 1e-9), 1)
    share = jnp.maximum(1 / (1 + evidence), 1e-5 * width)  # The floor is float32's.
    centre = sums.means.mean(axis=0, where=is_present)
    shrunk = (1 - share) * covariance + share * variance * jnp.eye(width, dtype=jnp.float32)
    whitened = _Whitened(centre, scales, jnp.linalg.cholesky(shrunk), sums.means)
    return whitened._replace(means=whitened(sums.means))


class Scorer(struct.PyTreeNode):
    """A solved head. Calling it on features (n, width) gives their logits (n, classes).

    Attributes:
        counts: The head's counts.
        degrees: The head's degrees of freedom.
        views: The whitening of each of the head's sums.
        is_embedding: Whether the cosine is used, and not the distance.
    """

    counts: Array
    degrees: Array
    views: tuple[_Whitened, ...]
    is_embedding: Array

    @jax.jit
    def __call__(self, features: ArrayLike) -> Array:
        """Returns the logits. That of a class without examples is −∞."""
        width, counts = len(self.views[0].centre), jnp.maximum(self.counts, 1)
        x, *expanded = _views(features, width)
        plain, is_present = self.views[0], self.counts > 0
        # Constants here were chosen on validation data, so that the softmax is about calibrated.
        logits = matmul(plain(x), plain.means.T) - jnp.sum(plain.means**2, axis=1) / 2
        logits *= 0.5 * (self.degrees + 1) / (self.degrees + 1 + width)
        if expanded:
            cosines = matmul(_unit(self.views[1](expanded[0])), _unit(self.views[1].means).T)
            cosines *= jnp.sqrt(1 + 2 / counts)  # Noise in a mean lowers its cosines by this.
            classes, rarity = is_present.sum(), jnp.mean(1 / counts, where=is_present)
            scale = 2.25 * classes**0.12 * (1 - 1 / classes) * rarity**-0.3
            logits = jnp.where(self.is_embedding, scale * jnp.arcsinh(cosines / 0.3), logits)
        return jnp.where(is_present, logits, -jnp.inf)


def _differ_by_angle(is_present: Array, means: Array, expanded: Array) -> Array:
    """Returns False if classes differ by magnitude or lie on a line, which a cosine cannot see."""
    norms = (jnp.linalg.norm(x[:, : means.shape[1]], axis=1) for x in (means, expanded))
    magnitudes = divide_or_zero(*norms)
    spread = jnp.where(is_present[:, None], means - means.mean(0, where=is_present[:, None]), 0)
    energy = jnp.sum(spread**2)
    is_line = jnp.linalg.norm(divide_or_zero(matmul(spread.T, spread), energy)) > 0.9
    by_magnitude = is_present.sum() * magnitudes.var(where=is_present) > energy / 5
    return ~by_magnitude & ~(is_line & (is_present.sum() > 2))


@jax.jit
def solve(head: Head) -> Scorer:
    """Does the part of `score` that is the same for all features, with a Cholesky factorisation."""
    if not len(head.counts):
        raise InputError("The head has no class yet.")
    plain, *expanded = head.sums
    overall = _pool(head.replace(sums=(plain,)), jnp.zeros_like(head.counts), 1)
    ((mean, scatter),) = overall.sums
    deviations = jnp.sqrt(jnp.diag(scatter) / jnp.maximum(overall.degrees, 1))
    deviations = jnp.where(deviations <= 1e-6 * jnp.abs(mean[0]), 0, deviations)
    views = [_whiten(head, plain, divide_or_zero(1.0, deviations), head.degrees / head.width)]
    for sums in expanded:
        # Random features vary little, and would stay hidden if shrinkage fell only in proportion.
        ratio = head.degrees / len(sums.scatter)
        views.append(
            _whiten(head, sums, jnp.ones_like(sums.means[0]), jnp.maximum(ratio, ratio**2))
        )
    varies = deviations > 0
    is_alike = deviations**2 >= jnp.mean(deviations**2, where=varies) / 100
    is_embedding = (is_alike.sum() >= 0.75 * varies.sum()) & bool(expanded)
    if expanded:
        is_embedding &= _differ_by_angle(head.counts > 0, plain.means, expanded[0].means)
    return Scorer(head.counts, head.degrees, tuple(views), is_embedding)


def score(head: Head, features: ArrayLike) -> Array:
    """Returns the logits (n, classes) of features (n, width), with all classes equally likely.

    The features and the class means are centred, and whitened by the within-class covariance, which
    is shrunk towards a multiple of the identity by at most width / (width + degrees).

    An embedding has at least 128 features, of which three in four vary by at least a tenth of their
    typical amount, and its classes differ in direction. It is scaled to unit length, expanded by
    2,000 random features, and scored by the cosine with each mean. Other features, such as a
    table's columns, are standardised and scored by the squared distance.
    """
    return solve(head)(features)
