"""An optimizer's state: what it holds, and what happens when it is restored or kept too long."""

import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import jaxcl
from docs.examples import orbax_resume
from jaxcl import transforms
from jaxcl._utils.pytrees import tree_nbytes
from jaxcl.subspaces import project_onto
from jaxcl.testing import assert_orthonormal, assert_outputs_unchanged
from tests import protected
from tests.common import padded_subspace, projector

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
PARAMS = {"w": np.ones((4, 2), np.float32)}


def dense(params, x):
    return x @ params["w"]


def spanning(columns):
    spaces = jaxcl.empty_subspaces(dense, PARAMS, np.ones((1, 4)))
    basis = np.array(columns, float).T / np.linalg.norm(columns, axis=1)
    return spaces.replace(layers={"w": padded_subspace(basis)}, task_count=jnp.int32(1))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([[1, 0, 0, 0]], [[0, 1, 0, 0]]),
        ([[1, 1, -1, -1]], [[1, -1, 1, -1]]),
        ([[1, 1, 0, 0], [0, 0, 1, 1]], [[1, 0, 1, 0], [0, 1, 0, 1]]),
    ],
)
def test_subspaces_with_the_same_numbers_in_other_places_are_told_apart(first, second):
    state = jaxcl.project_gradients(spanning(first)).init(PARAMS)
    update = jaxcl.project_gradients(spanning(second)).update
    with pytest.raises(ValueError, match="other subspaces"):
        update(PARAMS, state)
    assert np.isnan(jax.jit(lambda state: update(PARAMS, state)[0])(state)["w"]).all()


def test_a_state_from_the_first_release_still_trains():
    spaces = spanning([[1, 0, 0, 0]])
    projection = jaxcl.project_gradients(spaces)
    # That release summed the bits of the basis, the rank and the task count, which are three 1.0s.
    state = projection.init(PARAMS).replace(fingerprints=jnp.full(2, 3 * 0x3F800000, jnp.uint32))
    for update in (projection.update, jax.jit(projection.update)):
        assert update(PARAMS, state)[0]["w"][:, 0].tolist() == [0, 1, 1, 1]


def into_a_state_without_a_layer(state):
    model = protected.apply_fn, protected.PARAMS, protected.OLD
    fewer = jaxcl.empty_subspaces(*model, layers=["embed", "left", "experts"], max_rank=3)
    target = jaxcl.project_gradients(fewer).init(protected.PARAMS)
    return serialization.from_bytes(target, serialization.to_bytes(state))


def on_bases(change):
    def restore(state):
        changed = jax.tree.map(lambda x: change(x) if x.ndim > 1 else x, state.subspaces)
        return state.replace(subspaces=changed)

    return restore


@pytest.mark.parametrize(
    "restore",
    [
        into_a_state_without_a_layer,
        on_bases(lambda basis: basis[..., :1]),
        on_bases(lambda basis: basis.astype(jnp.bfloat16)),
        lambda state: state.replace(
            subspaces=state.subspaces.replace(lookups={"embed": jnp.zeros(10, bool)})
        ),
    ],
    ids=["fewer layers", "lower max_rank", "bfloat16", "fresh lookups"],
)
def test_a_state_that_was_restored_in_part_does_not_train(restore):
    params, spaces = protected.PARAMS, protected.subspaces(protected.OLD, max_rank=3)
    projection = jaxcl.project_gradients(spaces)
    state = restore(projection.init(params))
    with pytest.raises(ValueError, match="no longer holds the subspaces"):
        projection.update(params, state)
    with pytest.raises(ValueError, match="no longer holds the subspaces"):
        jax.jit(projection.update)(params, state)
    with pytest.raises(ValueError, match="no longer holds the subspaces"):
        jax.jit(projection.update)(params, state, params)


def test_a_partly_restored_state_is_repaired_only_by_all_of_its_subspaces():
    params, spaces = protected.PARAMS, protected.subspaces(protected.OLD, max_rank=3)
    projection = jaxcl.project_gradients(spaces)
    state = on_bases(lambda basis: basis.at[..., 1:].set(0))(projection.init(params))
    updates, _ = projection.update(params, jaxcl.replace_subspaces(state, spaces))
    new = optax.apply_updates(params, updates)
    assert_outputs_unchanged(protected.apply_fn, params, new, protected.OLD)
    with pytest.raises(ValueError, match="had lost part of its subspaces"):
        jaxcl.replace_subspaces(state, state.subspaces)


def test_what_only_a_restored_state_knows_to_be_frozen_stays_frozen():
    params, x = {**PARAMS, "bias": np.ones(2, np.float32)}, np.eye(4, dtype=np.float32)[:1]
    biased = jaxcl.collect_moments(lambda p, x: dense(p, x) + p["bias"], params, [x])
    saved = jaxcl.project_gradients(
        jaxcl.principal_subspaces(biased, max_rank=2, previous=None)
    ).init(params)
    projection = jaxcl.project_gradients(jaxcl.empty_subspaces(dense, params, x, max_rank=2))
    state = serialization.from_bytes(projection.init(params), serialization.to_bytes(saved))
    moments = jaxcl.collect_moments(dense, params, [x])
    later = jaxcl.principal_subspaces(moments, previous=state.subspaces, max_rank=2)
    assert not projection.update(params, jaxcl.replace_subspaces(state, later))[0]["bias"].any()


@pytest.mark.slow
def test_a_new_process_resumes_from_an_orbax_checkpoint_alone(tmp_path):
    script = (
        f"from docs.examples import orbax_resume; orbax_resume.learn({str(tmp_path)!r}, until=2)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])
    second = orbax_resume.learn(tmp_path, until=2)
    third = orbax_resume.learn(tmp_path, until=3)
    assert not np.array_equal(second["body"], third["body"])
    for task in range(2):
        assert_outputs_unchanged(orbax_resume.MODELS[task], second, third, orbax_resume.DATA[task])


@pytest.mark.parametrize("frozen", ["*t", lambda tree: {name: name[-1] == "t" for name in tree}])
def test_frozen_layers_take_no_room_in_any_task_s_state(frozen):
    params, first = protected.PARAMS, protected.subspaces(protected.OLD)
    optimizer = jaxcl.constrain(jaxcl.project_gradients(first, frozen=frozen), optax.sgd(1.0, 0.9))
    later = protected.subspaces(protected.NEW, previous=first)
    for state in (optimizer.init(params), jaxcl.replace_subspaces(optimizer.init(params), later)):
        assert set(state.projection_state.subspaces.layers) == {"embed", "experts"}
        state = optax.tree_map_params(optimizer, jnp.zeros_like, state)
        updates, _ = jax.jit(optimizer.update)(params, state)
        assert {name for name, x in updates.items() if not x.any()} == {"left", "right", "bias"}
        assert np.isfinite(updates["embed"]).all()
    held = tree_nbytes((state.projection_state.subspaces.layers, later.lookups))
    assert f"state {held:,} more" in " ".join(jaxcl.summary(later, params, frozen=frozen).split())


@pytest.mark.parametrize("rank", range(5))
def test_what_null_spaces_protect_works_as_subspaces_at_every_rank(rank, tmp_path):
    rows = np.eye(4, dtype=np.float32) * (np.arange(4) < rank)
    moments = jaxcl.collect_moments(dense, PARAMS, [rows])
    spaces = jaxcl.null_spaces(moments, warn_if_full=False, previous=None).protected
    assert_orthonormal(spaces)
    jaxcl.save(tmp_path / "spaces.npz", spaces)
    loaded = jaxcl.load(tmp_path / "spaces.npz")
    for same in (
        jaxcl.merge(loaded, spaces),
        jaxcl.merge(spaces, loaded),
        jaxcl.principal_subspaces(moments, previous=spaces),
        jaxcl.replace_subspaces(jaxcl.project_gradients(spaces).init(PARAMS), loaded).subspaces,
    ):
        assert same.ranks == {"w": rank}
        np.testing.assert_allclose(projector(same.layers["w"].basis), rows, atol=1e-6)
    np.testing.assert_allclose(project_onto(spaces.layers["w"], np.eye(4)), rows, atol=1e-6)
    damping = transforms.damp_gradients(spaces, {"w": jnp.ones(spaces.layers["w"].capacity)})
    np.testing.assert_allclose(
        damping.update(PARAMS, damping.init(PARAMS))[0]["w"][:, 0], 1 - rows.sum(1), atol=1e-6
    )
