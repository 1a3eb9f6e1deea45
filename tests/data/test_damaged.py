"""Damaged bytes are read as what they say, or refused in one line that names the file."""

import gzip
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxcl._data.published.loading import load_dataset
from tests import made_up
from tests.data.test_published import write_pickles


@st.composite
def damaged(draw, content):
    """The content cut short, lengthened, or with a run of bytes changed, often in its header."""
    place = draw(st.integers(0, 19) | st.integers(0, len(content) - 1)) % len(content)
    noise = draw(st.binary(min_size=1, max_size=4))
    changed = content[:place] + noise + content[place + len(noise) :]
    return draw(st.sampled_from([content[:place], content + noise, changed]))


def for_all_damage(name, folder, path, check):
    """Calls `check(content, test examples)` on each damaged file that is not refused."""
    whole, refusals = path.read_bytes(), []

    @settings(max_examples=100)
    @given(damaged(whole))
    def read(content):
        path.write_bytes(content)
        try:
            check(content, load_dataset(name, folder).test)
        except ValueError as error:
            refusals.append(str(error))

    read()
    assert len(refusals) > 20
    assert all(str(path.parent) in line and "\n" not in line for line in refusals)


@pytest.mark.parametrize("file", ["images-idx3", "labels-idx1"])
@pytest.mark.parametrize("packed", [False, True])
def test_idx_files(file, packed, tmp_path):
    parts = made_up.random_parts("mnist", train_per_class=1, test_per_class=1)
    suffix, encode = (".gz", lambda raw: gzip.compress(raw, mtime=0)) if packed else ("", bytes)
    made_up.write_idx(tmp_path, *parts, suffix=suffix, encode=encode)
    field = file.partition("-")[0]

    def check(content, test):
        array = getattr(test, field)
        # Only gzip has a checksum.
        expected = made_up.idx(getattr(parts[1], field)) if packed else content
        assert made_up.idx(array) == expected

    for_all_damage("mnist", tmp_path, tmp_path / f"t10k-{file}-ubyte{suffix}", check)


def test_cifar_s_binary_version(tmp_path):
    made_up.write_dataset("cifar10", tmp_path, train_per_class=1, test_per_class=1)

    def check(content, test):
        assert test.labels.max() < 10
        assert np.column_stack([test.labels, made_up.planes(test.images)]).tobytes() == content

    for_all_damage("cifar10", tmp_path, next(tmp_path.rglob("test_batch.bin")), check)


def test_cifar_s_python_version(tmp_path):
    _, whole = write_pickles("cifar10", tmp_path, lambda batch: pickle.dumps(batch, 4))

    def check(content, test):
        assert test.images.shape == whole.images.shape
        assert np.sum(test.images != whole.images) + np.sum(test.labels != whole.labels) <= 4

    for_all_damage("cifar10", tmp_path, next(tmp_path.rglob("test_batch")), check)
