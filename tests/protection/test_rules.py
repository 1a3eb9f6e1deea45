import functools
import warnings

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxcl
from jaxcl.testing import assert_orthonormal
from tests import protected
from tests.common import (
    KEY,
    WIDTH,
    init_params,
    linear_net,
    low_rank_rows,
    normal,
    orthonormal,
    projector,
)

RNG = np.random.default_rng(0)
PARAMS = init_params()
BASIS = orthonormal(RNG, WIDTH, WIDTH)
FIRST, SECOND = low_rank_rows(RNG, 64, BASIS[:, :3]), low_rank_rows(RNG, 64, BASIS[:, 2:6])


def moments(*batches):
    return jaxcl.collect_moments(linear_net, PARAMS, batches)


def samples(*batches, **options):
    return jaxcl.collect_samples(KEY, linear_net, PARAMS, batches, **options)


# These compile once for each shape, where the collectors do so at every call.
moments_of = jax.jit(functools.partial(jaxcl.update_moments, None, linear_net, PARAMS))
samples_of = jax.jit(functools.partial(jaxcl.update_samples, KEY, None, linear_net, PARAMS))


def principal(inputs, **options):
    return jaxcl.principal_subspaces(
        moments_of(inputs), **{"energy": 1.0, "previous": None, **options}
    )


def local(inputs, **options):
    return jaxcl.local_subspaces(
        KEY, samples_of(inputs), **{"anchors": 3, "rank": 5, "previous": None, **options}
    )


def per_task(inputs, **options):
    return jaxcl.task_subspaces(moments_of(inputs), **{"energy": 1.0, "previous": None, **options})[
        0
    ]


def null(inputs, **options):
    return jaxcl.null_spaces(
        moments_of(inputs), energy=1.0, **{"previous": None, **options}
    ).protected


def test_moments_do_not_depend_on_batching():
    collected = moments(FIRST[:1], FIRST[1:1], FIRST[1:40], FIRST[40:])
    hidden = FIRST @ np.asarray(PARAMS["hidden"])
    np.testing.assert_allclose(collected.layers["hidden"].gram, FIRST.T @ FIRST, atol=1e-4)
    np.testing.assert_allclose(collected.layers["head"].gram, hidden.T @ hidden, atol=1e-4)
    assert collected.layers["head"].count == 64


def test_samples_are_distinct_rows_from_all_batches():
    numbered = np.tile(np.arange(400, dtype=np.float32)[:, None], WIDTH)
    kept = np.asarray(samples(*np.split(numbered, 4), max_samples=100).layers["hidden"][:, 0])
    assert len(set(kept)) == 100
    assert np.histogram(kept, 4, (0, 400))[0].min() >= 12
    assert samples(numbered[:7]).layers["hidden"].shape == (7, WIDTH)


@pytest.mark.parametrize("rule", [principal, local, per_task])
def test_each_rule_covers_every_task_so_far(rule):
    first = rule(FIRST)
    both = rule(SECOND, previous=first)
    assert (first.ranks, both.ranks) == ({"hidden": 3, "head": 3}, {"hidden": 6, "head": 6})
    assert_orthonormal(both.layers["hidden"])
    np.testing.assert_allclose(
        projector(both.layers["hidden"].basis), projector(BASIS[:, :6]), atol=1e-4
    )
    assert both.nbytes == 2 * WIDTH * 6 * 4


@pytest.mark.parametrize("rule", [principal, local])
@pytest.mark.filterwarnings("ignore:No room")
def test_max_rank_fixes_shapes_and_never_drops_protection_in_silence(rule):
    first = rule(FIRST, max_rank=5)
    with pytest.warns(
        UserWarning, match="frozen, because they need more directions than max_rank=5"
    ):
        both = rule(SECOND, previous=first, max_rank=5)
    assert first.layers["head"].basis.shape == both.layers["head"].basis.shape == (WIDTH, 5)
    np.testing.assert_array_equal(
        both.layers["head"].basis[:, :3], first.layers["head"].basis[:, :3]
    )
    assert_orthonormal(both)
    with pytest.warns(UserWarning, match="max_rank=2"):
        smaller = rule(FIRST, previous=first, max_rank=2)
    for spaces in (both, smaller, rule(FIRST, previous=both), jaxcl.merge(first, both)):
        assert not any(map(np.any, protected.project(spaces, PARAMS).values()))


def test_collection_and_rules_run_under_jit():
    @jax.jit
    def both_rules(inputs, previous):
        collected = jaxcl.update_moments(None, linear_net, PARAMS, inputs)
        drawn = jaxcl.update_samples(KEY, None, linear_net, PARAMS, inputs)
        return (
            jaxcl.principal_subspaces(collected, energy=1.0, previous=previous, max_rank=8),
            jaxcl.local_subspaces(KEY, drawn, anchors=3, rank=5, previous=previous),
        )

    for spaces in both_rules(SECOND, principal(FIRST, max_rank=8)):
        assert spaces.ranks == {"hidden": 6, "head": 6}


def test_energy_per_layer_follows_the_order_of_use():
    expected = {"hidden": 4, "head": 1}
    assert principal(SECOND, energy=(1.0, 0.1)).ranks == expected
    assert principal(SECOND, energy={"head": 0.1, "hidden": 1.0}).ranks == expected


@pytest.mark.parametrize("rule", [principal, per_task])
@pytest.mark.parametrize("energy", [0, 1.5, np.nan, "all", (), (0.9, 0.9, 0.9), {"hidden": 0.9}])
def test_a_bad_energy_is_named(rule, energy):
    with pytest.raises(ValueError, match="energy"):
        rule(FIRST, energy=energy)


@pytest.mark.parametrize("collect", [moments, lambda *batches: samples(*batches, max_samples=1)])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_bad_activation_names_its_layer(collect, value):
    spoilt = FIRST.copy()
    spoilt[5, 0] = value
    with pytest.raises(ValueError, match="layer 'hidden'"):
        collect(spoilt, FIRST)


def test_misuse_raises():
    with pytest.raises(ValueError, match="no data"):
        moments()
    with pytest.raises(TypeError, match=r"pass \[inputs\]"):
        jaxcl.collect_moments(linear_net, PARAMS, FIRST)
    with pytest.raises(TypeError, match="must be Moments"):
        jaxcl.principal_subspaces(samples_of(FIRST), previous=None)
    with pytest.raises(TypeError, match="previous must be Subspaces"):
        principal(FIRST, previous=moments_of(FIRST))
    with pytest.raises(ValueError, match="cut"):
        local(FIRST, cut=1.0)
    wider = {**PARAMS, "head": np.ones((WIDTH, 9), "float32")}
    with pytest.raises(ValueError, match="'head' has shape"):
        jaxcl.principal_subspaces(
            jaxcl.collect_moments(linear_net, wider, [FIRST]), previous=principal(FIRST)
        )


def test_subspaces_of_a_model_with_other_names_are_refused():
    other = jaxcl.collect_moments(lambda p, x: x @ p["w"], {"w": PARAMS["hidden"]}, [FIRST])
    with pytest.raises(ValueError, match=r"'hidden'.*another model"):
        jaxcl.principal_subspaces(other, previous=principal(FIRST))


def test_a_policy_only_tightens_and_a_changed_closure_is_seen():
    params = {name: normal(RNG, WIDTH, 2) for name in "abc"}
    spaces = None

    def apply_fn(params, inputs):
        return inputs @ params[head]

    for head in "ab":  # noqa: B007
        collected = jaxcl.collect_moments(apply_fn, params, [FIRST])
        spaces = jaxcl.principal_subspaces(collected, energy=1.0, previous=spaces)
    assert spaces.ranks == {"a": 3, "b": 3}
    assert spaces.layout.by_path["c"].policy == jaxcl.Policy.FREE

    collected = jaxcl.collect_moments(lambda p, x: x @ jnp.tanh(p["a"]), params, [FIRST])
    spaces = jaxcl.principal_subspaces(collected, previous=spaces)
    assert spaces.layout.by_path["a"].policy == jaxcl.Policy.FROZEN
    assert spaces.ranks == {"b": 3}


def test_collecting_with_dropout_on_is_refused():
    model = nnx.Sequential(
        nnx.Dropout(0.5, rngs=nnx.Rngs(0)), nnx.Linear(WIDTH, 2, rngs=nnx.Rngs(0))
    )
    with pytest.raises(ValueError, match="Is dropout on"):
        jaxcl.collect_moments(lambda model, x: model(x), model, [FIRST])


@pytest.mark.parametrize("params", [PARAMS, jax.tree.map(np.array, PARAMS)], ids=["jax", "numpy"])
def test_a_parameter_that_is_closed_over_raises(params):
    with pytest.raises(ValueError, match="closes over the parameter 'hidden'"):
        jaxcl.collect_moments(lambda p, x: x @ params["hidden"] @ p["head"], params, [FIRST])
    with pytest.raises(ValueError, match="closes over the parameter 'hidden'"):
        jaxcl.collect_moments(lambda p, x: x @ p["hidden"] @ params["hidden"], params, [FIRST])


def test_local_spaces_that_protect_little_freeze_their_layers():
    with pytest.warns(UserWarning, match=r"frozen, because .* less than half.*bandwidth=0.01"):
        assert local(SECOND, kernel="uniform", bandwidth=0.01).ranks["hidden"] == WIDTH


@pytest.mark.parametrize("rule", [principal, local, per_task, null])
def test_warn_if_full_changes_only_the_warning(rule):
    inputs = 8 * orthonormal(np.random.default_rng(0), 64, WIDTH)
    # Three local spaces of rank 5 cannot fill a layer alone.
    options = (
        {"previous": principal(inputs @ np.float32(projector(BASIS[:, 1:])))}
        if rule is local
        else {}
    )
    with pytest.warns(UserWarning, match=r"No room is left in \['hidden'") as caught:
        loud = rule(inputs, **options)
    assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings(action="error"):
        quiet = rule(inputs, warn_if_full=False, **options)
    assert quiet.ranks["hidden"] == WIDTH
    jax.tree.map(np.testing.assert_array_equal, quiet, loud)


def along(energies):
    """64 inputs with these energies along the first columns of `BASIS`."""
    rows = np.sqrt(energies, dtype=np.float32)[:, None] * BASIS.T[: len(energies)]
    return np.pad(rows, ((0, 64 - len(rows)), (0, 0)))


@pytest.mark.parametrize(
    ("energy", "own", "all_tasks"),
    [
        (0.4, [1], [0, 1, 2]),
        (0.7, [1, 3], [0, 1, 2, 3]),
        (0.9, [1, 3, 4], [0, 1, 2, 3, 4]),  # GPM's rule counts direction 0, and stops before 4.
        (0.95, [0, 1, 3, 4], [0, 1, 2, 3, 4]),
        (1.0, [0, 1, 3, 4, 5], [0, 1, 2, 3, 4, 5]),
    ],
)
def test_a_tasks_basis_is_the_strongest_of_the_old_and_the_new_directions(energy, own, all_tasks):
    previous, collected = per_task(along([3, 2, 1])), moments_of(along([6, 50, 0, 35, 8, 1]))
    spaces, masks = jax.device_get(
        jaxcl.task_subspaces(
            collected, energy={"hidden": energy, "head": 1.0}, previous=previous, robust=False
        )
    )
    basis, mask = spaces.layers["hidden"].basis, masks["hidden"]
    assert_orthonormal(spaces)
    assert (spaces.task_count, spaces.ranks["head"], mask.shape) == (2, 6, (WIDTH,))
    np.testing.assert_array_equal(basis[:, :3], np.asarray(previous.layers["hidden"].basis)[:, :3])
    np.testing.assert_allclose(projector(basis[:, mask]), projector(BASIS[:, own]), atol=1e-5)
    np.testing.assert_allclose(projector(basis), projector(BASIS[:, all_tasks]), atol=1e-5)


def test_task_subspaces_protect_groups_and_tables_as_gpm_does():
    spaces, masks = jaxcl.task_subspaces(
        protected.moments(protected.OLD), energy=1.0, previous=None
    )
    assert {
        path: np.flatnonzero(mask).tolist() for path, mask in jax.device_get(masks).items()
    } == {path: [0, 1] for path in ("embed", "left", "right")}
    expected = protected.project(protected.subspaces(protected.OLD))
    chex.assert_trees_all_close(protected.project(spaces), expected, atol=1e-5)


def test_task_subspaces_refuse_other_types_and_bad_moments():
    with pytest.raises(TypeError, match="must be Moments"):
        jaxcl.task_subspaces(samples_of(FIRST), previous=None)
    with pytest.raises(TypeError, match=r"previous must be Subspaces.*not tuple"):
        per_task(SECOND, previous=jaxcl.task_subspaces(moments_of(FIRST), previous=None))
    with pytest.raises(ValueError, match="layer 'hidden'"):
        per_task(np.nan * FIRST)


def test_the_local_spaces_come_with_their_kernel_weights_and_the_energy_that_is_kept():
    inputs = normal(np.random.default_rng(0), 64, WIDTH) * np.float32([*[1] * 5, *[0.05] * 11])
    previous, rows = principal(FIRST), np.asarray(samples_of(inputs).layers["hidden"], float)
    spaces, layers = jax.device_get(local(inputs, previous=previous, return_local_spaces=True))
    jax.tree.map(np.testing.assert_array_equal, spaces, local(inputs, previous=previous))
    assert layers.keys() == {"hidden", "head"}
    found = layers["hidden"]
    assert isinstance(found, jaxcl.LocalSpaces)
    weights = found.models.column_weights
    assert (found.bases.shape, weights.shape) == ((3, WIDTH, 5), (3, 64))
    assert_orthonormal(found.bases)

    units = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    angles = np.arccos(np.clip(units[weights.argmax(axis=1)] @ units.T, -1, 1))
    np.testing.assert_allclose(weights, np.exp(-((angles / 0.5) ** 2) / 2), atol=1e-5)

    inside = projector(spaces.layers["hidden"].basis)
    kept = np.sum((rows @ inside) ** 2) / np.sum(rows**2)
    assert found.energy_kept == pytest.approx(kept, abs=1e-5)
    assert np.linalg.norm(found.bases - inside @ found.bases, 2, axis=(1, 2)).max() <= 0.25


def test_with_one_wide_kernel_the_local_space_is_the_truncated_svd():
    _, layers = local(
        along([81, 25, 1]),
        anchors=1,
        rank=2,
        kernel="uniform",
        bandwidth=4.0,
        return_local_spaces=True,
    )
    found, left_out = jax.device_get(layers["hidden"]), 1 / 107
    np.testing.assert_allclose(projector(found.bases[0]), projector(BASIS[:, :2]), atol=1e-4)
    np.testing.assert_array_equal(found.models.column_weights, 1)
    matrix = samples_of(along([81, 25, 1])).layers["hidden"].T
    assert jaxcl.subspaces.reconstruction_error(found.models, matrix) == pytest.approx(
        left_out**0.5, abs=1e-4
    )
    assert found.energy_kept == pytest.approx(1 - left_out, abs=1e-5)


def test_layers_with_one_input_each_get_local_spaces_and_groups_get_none():
    def rule():
        drawn = jaxcl.update_samples(KEY, None, protected.apply_fn, protected.PARAMS, protected.OLD)
        return jaxcl.local_subspaces(
            KEY, drawn, anchors=3, rank=5, return_local_spaces=True, previous=None
        )

    spaces, layers = jax.eval_shape(rule)
    assert spaces.layers.keys() == {"embed", "left", "right", "experts"}
    assert {path: found.bases.shape for path, found in layers.items()} == dict.fromkeys(
        ("embed", "left", "right"), (3, 8, 5)
    )
