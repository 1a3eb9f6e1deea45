import json
import zipfile
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxcl
from jaxcl.testing import assert_orthonormal, assert_outputs_unchanged
from tests.common import KEY
from tests.protected import NEW, OLD, PARAMS, apply_fn, moments, project, subspaces

STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize(
    "make",
    [
        lambda: moments(OLD),
        lambda: subspaces(NEW, previous=subspaces(OLD), max_rank=5),
        lambda: jaxcl.empty_subspaces(apply_fn, PARAMS, OLD),
    ],
)
def test_what_is_saved_is_loaded_as_it_was(tmp_path, make):
    value, path = make(), tmp_path / "new folder" / "memory"
    jaxcl.save(path, value)
    loaded = jaxcl.load(str(path))
    assert jax.tree.structure(loaded) == jax.tree.structure(value)
    chex.assert_trees_all_equal(loaded, value, strict=True)
    assert len(set(map(id, loaded.layers.values()))) == len(set(map(id, value.layers.values())))
    assert list(path.parent.iterdir()) == [path]


def test_files_of_format_1_still_open_and_protect():
    """These files are never written again."""
    loaded = jaxcl.load(STORED / "moments_v1.npz")
    plain = {path: m.replace(norms=None, unit_sum=None) for path, m in moments(OLD).layers.items()}
    chex.assert_trees_all_close(loaded.layers, plain, atol=1e-6)
    later = subspaces(NEW, previous=jaxcl.load(STORED / "subspaces_v1.npz"))
    assert (later.task_count, later.ranks) == (2, {"embed": 3, "left": 3, "right": 3, "experts": 6})
    for spaces in (later, jaxcl.principal_subspaces(loaded, energy=1.0, previous=None)):
        assert_outputs_unchanged(
            jax.jit(apply_fn), PARAMS, jax.tree.map(np.add, PARAMS, project(spaces)), OLD
        )


@settings(max_examples=200)
@given(st.data())
def test_a_damaged_file_is_refused_or_read_rightly(tmp_path_factory, data):
    whole = (STORED / "subspaces_v1.npz").read_bytes()
    damaged, place = bytearray(whole), data.draw(st.integers(0, len(whole) - 1))
    if data.draw(st.booleans()):
        del damaged[place:]
    else:
        damaged[place] ^= data.draw(st.integers(1, 255))
    path = tmp_path_factory.getbasetemp() / "damaged.npz"
    path.write_bytes(damaged)
    try:
        loaded = jaxcl.load(path)
    except ValueError as error:
        assert "damaged.npz is damaged" in str(error)  # noqa: PT017
    else:
        chex.assert_trees_all_equal(loaded, jaxcl.load(STORED / "subspaces_v1.npz"))


@pytest.mark.parametrize("header", [b"{'descr", b"{'descr': ("])
def test_an_array_header_that_cannot_be_parsed_is_refused(tmp_path, header):
    with zipfile.ZipFile(path := tmp_path / "damaged.npz", "w") as archive:
        archive.writestr("header.npy", b"\x93NUMPY\x01\x00" + bytes([len(header), 0]) + header)
    with pytest.raises(ValueError, match=r"damaged\.npz is damaged"):
        jaxcl.load(path)


def rewritten(path, header=(), **arrays):
    with np.load(STORED / "subspaces_v1.npz") as archive:
        text = json.dumps({**json.loads(archive["header"].item()), **dict(header)})
        np.savez(path, **{**archive, "header": text, **arrays})
    return path


def test_other_files_are_refused(tmp_path):
    path = tmp_path / "other.npz"
    with pytest.raises(FileNotFoundError):
        jaxcl.load(path)
    with pytest.raises(ValueError, match="format 99, which needs a newer jaxcl"):
        jaxcl.load(rewritten(path, {"format_version": 99}))
    for name, value in {
        "basis/left": np.zeros((9, 8), np.float32),
        "rank/left": np.int32(7),
        "lookups/embed": np.array([{"a": "pickle"}]),
    }.items():
        with pytest.raises(ValueError, match="damaged"):
            jaxcl.load(rewritten(path, **{name: value}))
    np.savez(path, weights=np.ones(3))
    with pytest.raises(ValueError, match=r"not written by jaxcl\.save"):
        jaxcl.load(path)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    path, old = tmp_path / "memory.npz", moments(OLD)
    jaxcl.save(path, old)
    with pytest.raises(ValueError, match="NaN"):
        jaxcl.save(path, jax.tree.map(lambda array: np.asarray(array) * np.nan, old))
    with pytest.raises(TypeError, match="not Samples"):
        jaxcl.save(path, jaxcl.collect_samples(KEY, apply_fn, PARAMS, [OLD]))

    def fill_the_disk(file, **arrays):
        file.write(b"PK")
        raise OSError("No space left on device")

    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        jaxcl.save(path, old)
    chex.assert_trees_all_equal(jaxcl.load(path), old)
    assert list(tmp_path.iterdir()) == [path]


def test_merged_moments_are_those_of_all_the_data():
    merged = jaxcl.merge(moments(OLD), moments(NEW), moments(OLD))
    chex.assert_trees_all_close(merged, moments(np.concatenate([OLD, NEW, OLD])), atol=1e-6)


def test_merged_subspaces_protect_both_and_no_more():
    merged = jaxcl.merge(subspaces(OLD), subspaces(NEW))
    assert_orthonormal(merged)
    assert (merged.task_count, merged.ranks) == (2, subspaces(OLD, NEW).ranks)
    chex.assert_trees_all_close(project(merged), project(subspaces(OLD, NEW)), atol=1e-4)


def test_merging_keeps_a_direction_that_differs_only_slightly():
    def line(*direction):
        inputs = [np.array([direction], np.float32)]
        collected = jaxcl.collect_moments(lambda w, x: x @ w, np.ones((3, 2)), inputs)
        return jaxcl.principal_subspaces(collected, previous=None)

    assert list(jaxcl.merge(line(1, 0, 0), line(1, 1e-3, 0)).ranks.values()) == [2]


def test_merging_refuses_what_does_not_fit():
    with pytest.raises(TypeError, match="Moments and Subspaces"):
        jaxcl.merge(moments(OLD), subspaces(OLD))
    with pytest.raises(TypeError, match="got list"):
        jaxcl.merge([moments(OLD), moments(NEW)])
    longer = jaxcl.collect_moments(apply_fn, {**PARAMS, "embed": np.ones((11, 8))}, [OLD])
    with pytest.raises(ValueError, match="'embed' has shape"):
        jaxcl.merge(moments(OLD), longer)


def test_files_of_format_2_still_open_and_protect():
    """These files are never written again. Adding to the sketch shows that Ω is the same."""
    options = {"sketch_rank": {"*": 3, "embed": 8}, "normalize": True}
    loaded = jaxcl.load(STORED / "sketches_v2.npz")
    fresh = jaxcl.collect_moments(apply_fn, PARAMS, [OLD], **options)
    known = {path: moment.replace(unit_sum=None) for path, moment in fresh.layers.items()}
    chex.assert_trees_all_close(loaded.layers, known, atol=1e-5)
    assert jaxcl.principal_subspaces(jaxcl.merge(loaded, fresh), previous=None).ranks["left"] == 2

    grown = {**PARAMS, "embed": np.pad(PARAMS["embed"], ((0, 2), (0, 0)), constant_values=1)}
    updates = project(jaxcl.load(STORED / "subspaces_grown_v2.npz"), grown)
    assert (updates["embed"][10:] == 1).all()
    new = jax.tree.map(np.add, grown, updates)
    assert_outputs_unchanged(lambda p, x: apply_fn(p, x)[:, :10], PARAMS, new, OLD)
