import json
import warnings

import jax
import numpy as np
import pytest

import jaxcl
from jaxcl import Policy
from jaxcl.subspaces.basis import Complement
from jaxcl.testing import assert_orthogonal, assert_orthonormal, assert_outputs_unchanged
from tests.common import KEY, normal, orthonormal, padded_subspace, relative_change
from tests.protected import NEW, OLD, PARAMS, apply_fn, moments, project, subspaces

RNG = np.random.default_rng(0)
STEP = jax.tree.map(lambda leaf: normal(RNG, *leaf.shape) / 50, PARAMS)


def add(params, step):
    return jax.tree.map(np.add, params, step)


@pytest.fixture(scope="module")
def spaces():
    return subspaces(OLD)


def test_drift_is_the_change_of_each_layers_output_on_the_old_data():
    new = add(PARAMS, STEP)
    measured, x = jaxcl.drift(moments(OLD), PARAMS, new), PARAMS["embed"][OLD]
    hidden = (np.tanh(x @ PARAMS["left"]) + x @ PARAMS["right"] + PARAMS["bias"]).reshape(-1, 2, 4)
    last = np.einsum("bei,eio->beo", hidden, PARAMS["experts"]).reshape(-1, 8)
    uses = {
        "embed": [lambda w: w[OLD], lambda w: last @ w.T],
        "left": [lambda w: x @ w],
        "right": [lambda w: x @ w],
        "experts": [lambda w: np.einsum("bei,eio->beo", hidden, w)],
    }
    expected = {
        path: max(relative_change(use(new[path]), use(PARAMS[path])) for use in uses[path])
        for path in uses
    }
    assert measured.layers == pytest.approx(expected, rel=1e-3)
    assert measured.unmeasured == ("bias",)


def test_a_projected_step_has_no_drift_and_a_nan_is_not_hidden(spaces):
    new = add(PARAMS, project(spaces, STEP))
    measured = jaxcl.drift(moments(OLD), PARAMS, new)
    assert max(measured.layers.values()) < 1e-4
    assert measured.unmeasured == ()
    spoilt = {**PARAMS, "left": np.nan * PARAMS["left"]}
    assert np.isnan(jaxcl.drift(moments(OLD), PARAMS, spoilt).layers["left"])


def test_drift_refuses_another_model(spaces):
    with pytest.raises(ValueError, match="new_params has no 'left'"):
        jaxcl.drift(moments(OLD), PARAMS, {**PARAMS, "left": np.ones((8, 9))})
    with pytest.raises(TypeError, match="must be Moments"):
        jaxcl.drift(spaces, PARAMS, PARAMS)


def test_diagnostics_are_plain_data(spaces):
    leaves = jaxcl.diagnose(spaces, collected=moments(NEW), updates=STEP)
    json.dumps(leaves, allow_nan=False)
    assert {path: (leaf.rank, leaf.full_rank, leaf.nbytes) for path, leaf in leaves.items()} == {
        "embed": (2, 8, 2 * 8 * 4 + 10),
        "left": (2, 8, 2 * 8 * 4),
        "right": (2, 8, 2 * 8 * 4),
        "bias": (None, None, 0),
        "experts": (4, 8, 4 * 4 * 4),
        "new_head": (None, None, 0),
    }
    assert [leaf.room for leaf in leaves.values()] == pytest.approx([0.6, 0.75, 0.75, 0, 0.5, 1])

    basis, new = np.linalg.qr(PARAMS["embed"][[1, 2]].T)[0], PARAMS["embed"][NEW]
    kept = np.sum((new @ basis) ** 2) / np.sum(new**2)
    assert leaves["left"].energy_kept == pytest.approx(kept, abs=1e-5)
    samples = jaxcl.collect_samples(KEY, apply_fn, PARAMS, [NEW])
    assert jaxcl.diagnose(spaces, collected=samples)["left"].energy_kept == pytest.approx(
        kept, abs=1e-5
    )
    lookups = jaxcl.collect_moments(lambda p, tokens: p["embed"][tokens], PARAMS, [NEW])
    assert jaxcl.diagnose(spaces, collected=lookups)["embed"].energy_kept == 0.5

    removed = np.linalg.norm(basis.T @ STEP["left"]) / np.linalg.norm(STEP["left"])
    assert leaves["left"].update_removed == pytest.approx(removed, abs=1e-5)
    assert (leaves["bias"].update_removed, leaves["new_head"].update_removed) == (1, 0)


def test_the_summary_gives_every_leaf_its_policy_and_shows_overrides(spaces):
    text = jaxcl.summary(spaces, {**PARAMS, "extra": np.ones(2)}, free="extra", frozen="right")
    rows = {cells[1]: cells[2:-1] for cells in map(split_row, text.splitlines()[-7:])}
    assert rows["left"] == ["8×8", "projected", "2 of 8", "75%", "is the weight of 'dot_general'"]
    assert rows["right"][1:] == ["frozen", "", "0%", "is named in frozen="]
    assert rows["bias"][1:] == ["frozen", "", "0%", "is added to activations, as a bias is"]
    assert rows["new_head"][1:] == ["free", "", "100%", "reaches no output"]
    assert rows["extra"][-1] == "is named in free="
    assert "No room" not in text
    assert jaxcl.diagnose(spaces, free="bi*")["bias"].policy == Policy.FREE


def test_the_summary_starts_with_what_needs_attention_and_groups_repeated_blocks():
    def deep(params, x):
        for block in params["blocks"]:
            x = jax.nn.relu(x @ block["w"]) + block["b"]
        return x

    blocks = [{"w": np.eye(4, dtype="f"), "b": np.zeros(4, "f")} for _ in range(12)]
    blocks[2]["w"] = np.diag(np.float32([1, 0, 0, 0]))
    collected = jaxcl.collect_moments(deep, {"blocks": blocks}, [np.eye(4, dtype="f")[:2]])
    text = jaxcl.summary(jaxcl.principal_subspaces(collected, previous=None), free="blocks/5/b")
    attention, totals, table = text.split("\n\n")
    assert attention == "Old tasks use blocks/5/b, which free= leaves unprotected."
    # Three blocks keep 8 of 16 weights free, nine keep 12, and one bias is free.
    assert f"{100 * (3 * 8 + 9 * 12 + 4) / 240:.3g}% of the 240 parameters" in totals
    padded = 12 * (4 * 4 * 4 + 4)
    marks = 2 * 4 * (11 * 2 * 4 + 11)  # Of all blocks but the last, whose results no layer reads.
    assert f"hold {padded + 4 + marks:,} bytes, and an optimizer's state {padded} more" in " ".join(
        totals.split()
    )
    assert [split_row(line)[1:6] for line in table.splitlines()[2:]] == [
        ["blocks/{0-11}/w", "4×4", "projected", "1-2 of 4", "50%-75%"],
        ["blocks/{0-4,6-11}/b", "4", "frozen", "", "0%"],
        ["blocks/5/b", "4", "free", "", "100%"],
    ]


def test_drift_is_measured_from_a_sketch_only_if_that_misses_nothing():
    rows, old = normal(RNG, 20, 8), {"w": PARAMS["left"]}
    new = {"w": old["w"] + STEP["left"]}

    def measure(rows):
        sketch = jaxcl.collect_moments(lambda p, x: x @ p["w"], old, [rows], sketch_rank=4)
        return jaxcl.drift(sketch, old, new)

    exact = np.linalg.norm(rows[:2] @ STEP["left"]) / np.linalg.norm(rows[:2] @ old["w"])
    assert measure(rows[:2]) == ({"w": pytest.approx(exact, rel=1e-3)}, ())
    assert measure(rows) == ({}, ("w",))


def split_row(line):
    return [cell.strip() for cell in line.split("|")]


def test_a_full_layer_is_reported_once_and_stays_in_the_summary(spaces, recwarn):
    with pytest.warns(UserWarning, match=r"No room is left in \['experts'\].*lower energy"):
        full = subspaces(np.array([3, 4]), previous=spaces)
    recwarn.clear()
    assert "No room is left in experts. To go on" in jaxcl.summary(subspaces(OLD, previous=full))
    assert not recwarn.list


def test_assert_orthonormal(spaces):
    basis = orthonormal(RNG, 6, 3)
    for good in (basis, padded_subspace(basis), Complement(padded_subspace(basis)), spaces):
        assert_orthonormal(good)
    for bad in (1.01 * basis, np.nan * basis, padded_subspace(basis).replace(rank=2)):
        with pytest.raises(AssertionError, match="orthonormal"):
            assert_orthonormal(bad)


@pytest.mark.parametrize("path", ["embed", "left", "experts", "bias"])
@pytest.mark.parametrize("leak", [0.01, np.nan])
def test_the_assertions_on_a_step_catch_a_leak_in_any_leaf(spaces, path, leak):
    step = jax.device_get(project(spaces, STEP))
    assert_orthogonal(step, spaces)
    assert_outputs_unchanged(jax.jit(apply_fn), PARAMS, add(PARAMS, step), OLD)
    step[path] = step[path] + leak * STEP[path]
    with pytest.raises(AssertionError, match=path):
        assert_orthogonal(step, spaces)
    with pytest.raises(AssertionError, match="Old outputs have moved"):
        assert_outputs_unchanged(jax.jit(apply_fn), PARAMS, add(PARAMS, step), OLD)


def test_inputs_whose_total_energy_overflows_float32_are_measured_without_a_warning():
    def kept(scale):
        inputs = np.float32(scale * np.random.default_rng(0).normal(size=(100, 64)))
        params = {"w": np.ones((64, 2), np.float32)}
        moments = jaxcl.collect_moments(lambda p, x: x @ p["w"], params, [inputs])
        spaces = jaxcl.principal_subspaces(moments, energy=0.9, previous=None)
        return jaxcl.diagnose(spaces, collected=moments)["w"].energy_kept

    with warnings.catch_warnings(action="error"):
        assert kept(4e17) == pytest.approx(kept(1.0), abs=1e-4)
