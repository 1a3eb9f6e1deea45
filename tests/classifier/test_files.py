"""No update, edit, kill or damaged file loses a model."""

import json
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from jaxcl import classifier
from jaxcl.errors import DataWarning, InputError
from tests.classifier.common import REQUESTS, vectors, write_photos, write_table

FILE = Path("model/classifier.npz")
STORED = Path(__file__).parents[1] / "stored" / "classifier_v1"


@pytest.fixture
def model():
    return classifier.learn("model", vectors("abc")).model


def test_updates_at_the_same_time_all_count():
    with ThreadPoolExecutor(5) as pool:
        list(pool.map(lambda name: classifier.learn("model", vectors(name)), "abcde"))
    assert classifier.load("model").counts == dict.fromkeys("abcde", 20)


@pytest.mark.slow
def test_a_kill_while_writing_leaves_the_old_model_and_no_lock(model):
    program = (
        "import os; from jaxcl import classifier; os.fsync = lambda _: os._exit(9);"
        "classifier.learn('model', ([[1, 2, 3, 4, 5]], ['d']))"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 9
    assert classifier.load("model").counts == model.counts
    assert "e" in classifier.learn("model", vectors("e")).model.classes
    assert {path.name for path in FILE.parent.iterdir()} <= {".lock", FILE.name}


@pytest.mark.usefixtures("model")
@pytest.mark.parametrize("damage", ["cut", "flipped", "empty", "newer"])
def test_a_damaged_model_names_itself_and_is_not_replaced(damage):
    content, arrays = FILE.read_bytes(), dict(np.load(FILE))
    flipped = content.replace(arrays["means0"].tobytes(), (-arrays["means0"]).tobytes())
    FILE.write_bytes({"cut": content[:-50], "flipped": flipped}.get(damage, b""))
    if damage == "newer":
        np.savez(FILE, **arrays | {"about": json.dumps({"format": 2})})
    damaged = FILE.read_bytes()
    with pytest.raises(InputError, match=r"classifier\.npz"):
        classifier.learn("model", vectors("d"))
    assert FILE.read_bytes() == damaged


def test_a_folder_of_other_files_does_not_become_a_model():
    with pytest.raises(InputError, match="Name the model's folder first"):
        classifier.learn(write_photos("week1"), write_photos("week2", seed=1))
    with pytest.raises(InputError, match="holds no classifier"):
        classifier.remove("absent", "a")
    assert not Path("absent").exists()


def test_a_model_holds_neither_texts_nor_pickles():
    classifier.learn("model", write_table("data.csv", [*REQUESTS, ("a secret", "cats")]))
    with np.load(FILE, allow_pickle=False) as arrays:
        assert "secret" not in arrays["about"].item()
        assert {arrays[name].dtype.kind for name in arrays if name != "about"} <= set("iuf")
    with zipfile.ZipFile(FILE) as archive:
        assert all(name.endswith(".npy") for name in archive.namelist())


def test_a_removed_class_is_never_predicted_and_can_be_learnt_again(model):
    x, _ = vectors("b", seed=1)
    assert "b" not in classifier.remove("model", "b").predict(x)
    assert len(classifier.load("model").digests) == 40
    assert classifier.learn("model", vectors("abc")).added == {"b": 20}
    with pytest.raises(InputError, match="No class would be left"):
        classifier.remove("model", *"abc")
    with pytest.raises(InputError, match="no class 'B'"):
        classifier.remove("model", "B")


def test_a_renamed_class_keeps_its_predictions(model):
    x, _ = vectors("abc", seed=1)
    expected = ["z" if name == "a" else name for name in model.predict(x)]
    assert classifier.rename("model", "a", "z").predict(x) == expected


def test_merging_counts_nothing_twice_and_needs_one_backbone(model):
    classifier.learn("other", vectors("cd", seed=1))
    assert classifier.merge("model", "other").counts == {"a": 20, "b": 20, "c": 40, "d": 20}
    with pytest.warns(DataWarning, match="already"):
        assert classifier.merge("model", "other").counts["d"] == 20
    classifier.learn("other", vectors("e"))
    with pytest.raises(InputError, match="40 of the 60 examples"):
        classifier.merge("model", "other")
    classifier.learn("photos", write_photos("week1"))
    with pytest.raises(InputError, match="cannot take images"):
        classifier.merge("model", "photos")


def test_the_stored_sample_of_format_1_predicts_as_it_did_and_grows():
    expected = json.loads((STORED / "predictions.json").read_text(encoding="utf-8"))
    model = classifier.merge("model", STORED)
    assert model.counts == {"cats": 2, "dogs": 2}
    np.testing.assert_allclose(model.probabilities(list(expected)), [*expected.values()], atol=1e-4)
    update = classifier.learn("model", write_table("more.csv", [*REQUESTS, ("a b", "letters")]))
    assert update[1:3] == ({"letters": 1}, 4)


def test_the_random_features_are_those_of_format_1():
    model = classifier.learn("model", (np.arange(256.0).reshape(2, 128), ["a", "b"])).model
    stored = [0.00844721, 0.00780157, 0.00807059, 0.00188313]
    np.testing.assert_allclose(model.head.sums[1].means[0, 128::500], stored, rtol=1e-4)
