"""A curvature in a file, and in a summary."""

from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcl
from tests.common import KEY
from tests.limit.common import OLD, PARAMS, moved

STORED = Path(__file__).parents[1] / "stored" / "curvature_v2.npz"
EVERY_KIND = {
    **PARAMS,
    "table": OLD[:10],
    "stack": OLD[:32].reshape(2, 16, 16),
    "bias": OLD[40],
    "scale": jnp.asarray(OLD[41], jnp.bfloat16),
    "unused": OLD[42],
}


def model(params, tokens):
    x = params["table"][tokens] @ params["hidden"] * params["scale"] + params["bias"]
    x = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["stack"])[0]
    return x @ params["head"]


def collect():
    options = {"rank": 2, "layers": ["table", "stack", "head"], "diagonal": "bias"}
    return jaxcl.collect_curvature(
        KEY,
        model,
        EVERY_KIND,
        [np.arange(40) % 5],
        likelihood="categorical",
        previous=None,
        **options,
    )


def test_what_is_saved_is_loaded_as_it_was(tmp_path):
    jaxcl.save(tmp_path / "curvature.npz", curvature := collect())
    chex.assert_trees_all_equal(jaxcl.load(tmp_path / "curvature.npz"), curvature, strict=True)


def test_a_file_of_format_2_still_opens_and_limits():
    """This file is never written again."""
    curvature = jaxcl.load(STORED)
    assert jaxcl.predicted_kl(curvature, EVERY_KIND) == 0
    new = {**moved(EVERY_KIND, 0.1), "hidden": EVERY_KIND["hidden"]}
    kept = jaxcl.project_params(curvature, new, max_estimated_kl=0.01)
    assert jaxcl.predicted_kl(curvature, kept) == pytest.approx(0.01, rel=1e-3)
    jaxcl.testing.assert_kl_within(model, EVERY_KIND, kept, [np.arange(5)], max_kl=0.01)


@pytest.mark.parametrize("name", ["reference/head", "layers/stack/inputs/values", "blind/bias"])
def test_a_file_with_an_array_of_another_shape_is_refused(tmp_path, name):
    with np.load(STORED) as archive:
        np.savez(tmp_path / "bad.npz", **{**archive, name: archive[name][None]})
    with pytest.raises(ValueError, match=f"is damaged.*{name}"):
        jaxcl.load(tmp_path / "bad.npz")


def test_a_curvature_of_format_2_takes_a_probe_that_states_its_likelihood():
    probe = jaxcl.collect_probe(model, EVERY_KIND, [np.arange(5)], likelihood="categorical")
    new = {**moved(EVERY_KIND, 0.3), "hidden": EVERY_KIND["hidden"]}
    kept = jaxcl.project_params(jaxcl.load(STORED), new, max_kl=0.001, probe=probe)
    assert 0.0009 < jaxcl.testing.measure_kl(model, EVERY_KIND, kept, [np.arange(5)]) <= 0.001


def test_a_curvature_that_is_saved_without_its_parameters_needs_those_very_ones(tmp_path):
    curvature = jaxcl.load(STORED)
    jaxcl.save(path := tmp_path / "small.npz", curvature, with_params=False)
    assert not any(name.startswith("reference") for name in np.load(path))
    for file in (path, STORED.with_name("curvature_without_params_v5.npz")):
        chex.assert_trees_all_equal(jaxcl.load(file, params=curvature.reference), curvature)
    for others in (None, moved(curvature.reference, 0.01)):
        with pytest.raises(ValueError, match="needs the very parameters"):
            jaxcl.load(path, params=others)


def test_the_summary_accounts_for_every_parameter():
    curvature = jaxcl.load(STORED)
    curvature = curvature.replace(blind=curvature.blind | {"stack": np.array([True, False])})
    printed = jaxcl.summary(curvature, EVERY_KIND, free="scale")
    rows = [line.split("|")[1:-1] for line in printed.splitlines() if line.startswith("| ")]
    assert {row[0].strip(): tuple(map(str.strip, row[2:5])) for row in rows[1:]} == {
        "table": ("limited", "5 of 10", "50%"),
        "hidden": ("frozen", "", "0%"),
        "scale": ("free", "", "100%"),
        "bias": ("limited", "", "100%"),
        "stack": ("limited", "2 of 16, 2 of 16", "50%"),
        "head": ("limited", "2 of 16, 2 of 4", "100%"),
        "unused": ("free", "", "100%"),
    }
    assert "Old tasks use scale," in printed
    assert "cannot bound a change of stack," in printed
    assert jaxcl.diagnose(curvature)["stack"].role == jaxcl.Role.BLIND
    assert f"{curvature.nbytes:,} bytes" in " ".join(printed.split())
