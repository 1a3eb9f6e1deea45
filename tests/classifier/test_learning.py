import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from jaxcl import classifier
from jaxcl.errors import DataWarning, InputError
from tests.classifier.common import REQUESTS, vectors, write_photos, write_table
from tests.pretrained.stand_ins import SAMPLES, copy, edit_tensors, publish

pytestmark = pytest.mark.filterwarnings("error::jaxcl.errors.JaxclWarning")


def test_photos_are_learnt_one_class_at_a_time_and_the_old_ones_may_go():
    for name in ("red", "blue", "green"):
        update = classifier.learn("shop", write_photos("week", [name]))
        assert update.added == {name: 6}
        shutil.rmtree("week")
    model = classifier.load("shop")
    assert model.inputs.origin.name == "facebook/dinov2-small"
    scores = classifier.evaluate(model, write_photos("test", seed=1))
    assert scores.recalls == {"blue": 1, "green": 1, "red": 1}
    assert model.predict(["test/red/0.png", "test/blue/1.png"]) == ["red", "blue"]


def test_arrays_of_images_are_read_like_their_files():
    from PIL import Image

    files = sorted(Path(write_photos("photos")).glob("*/*.png"))
    x, y = np.stack([Image.open(file) for file in files]), [file.parent.name for file in files]
    np.savez("floats.npz", x=np.moveaxis(x, 3, 1) / 255, y=y)
    expected = classifier.learn("folder", "photos", image_size=8).model.head.sums[0].means
    for index, data in enumerate(["floats.npz", (x, y), (files, y)]):
        model = classifier.learn(f"model{index}", data, image_size=8).model
        np.testing.assert_allclose(model.head.sums[0].means, expected, atol=1e-5)


@pytest.mark.parametrize(("word", "backbone"), [("cat", "all-MiniLM"), ("кошка", "multilingual")])
def test_the_backbone_for_text_suits_its_script(word, backbone):
    rows = [*REQUESTS * 300, *[(f"{word}.", "cats")] * 30]
    table = write_table("requests.csv", rows)
    model = classifier.learn("intents", table).model
    assert backbone in model.inputs.origin.name
    assert model.predict(["dog dog", "cat"]) == ["dogs", "cats"]


def test_any_order_or_split_gives_the_same_labels():
    (x, y), (tested, _) = vectors("abcde", noise=0.6), vectors("abcde", seed=1, noise=0.6)
    expected = classifier.learn("whole", (x, y)).model.predict(tested)
    for rows in np.split(np.random.default_rng(0).permutation(len(y)), 4):
        classifier.learn("mixed", (x[rows], y[rows]))
    for name in "dbeac":
        classifier.learn(name, (x[y == name], y[y == name]))
    assert classifier.load("mixed").predict(tested) == expected
    assert classifier.merge("merged", *"ecabd").predict(tested) == expected


def test_the_estimate_is_of_held_out_examples_and_probabilities_are_calibrated():
    update = classifier.learn("model", vectors("abcde", count=300, noise=0.6))
    scores = classifier.evaluate(update.model, vectors("abcde", count=1000, seed=1, noise=0.6))
    assert update.estimate.accuracy == pytest.approx(scores.accuracy, abs=0.04)
    assert scores.accuracy < 0.8
    assert scores.calibration_error < 0.03


def test_labels_that_mean_nothing_are_estimated_at_chance():
    x, y = np.random.default_rng(0).normal(size=(100, 90)), np.arange(100) % 2
    update = classifier.learn("model", (x, y))
    assert np.mean(np.array(update.model.predict(x), int) == y) > 0.85
    assert update.estimate.accuracy < 0.62


def test_old_classes_compete_in_the_estimate():
    classifier.learn("model", vectors("ab", count=100))
    twins = vectors("a", count=100, seed=1)[0], ["twin"] * 100
    assert classifier.learn("model", twins).estimate.accuracy < 0.7
    assert classifier.learn("model", vectors("c", count=1)).estimate is None


def test_data_that_is_given_twice_counts_once():
    first = classifier.learn("shop", write_photos("week1", ["red", "blue"]))
    shutil.copytree("week1", "copy")
    Path("copy/red/0.png").rename("copy/red/renamed.png")
    stored = Path("shop/classifier.npz").read_bytes()
    assert classifier.learn("shop", "copy")[1:3] == ({}, 12)
    assert Path("shop/classifier.npz").read_bytes() == stored
    update = classifier.learn("shop", write_photos("copy", ["green"], seed=1), "copy")
    assert update[1:3] == ({"green": 6}, 30)
    assert update.model.counts == first.model.counts | {"green": 6}


def test_equal_rows_of_one_table_of_numbers_are_separate_observations():
    data = np.array([[0.0], [0.0], [1.0]]), ["a", "a", "b"]
    assert classifier.learn("model", data).added == {"a": 2, "b": 1}
    assert classifier.learn("model", data).repeated == 3


def ratings(count, seed):
    rng, y = np.random.default_rng(seed), np.arange(count) % 2
    return rng.random((count, 4)) < 0.3 + 0.4 * y[:, None], y


def test_rows_that_recur_by_chance_count_in_every_table_but_not_in_a_longer_copy():
    (x, y), model = ratings(400, 0), "model"
    assert classifier.learn(model, (x[:100], y[:100])).repeated == 0
    assert classifier.learn(model, (x[300:], y[300:])).repeated == 0
    update = classifier.learn(model, (x[:300], y[:300]))
    assert (update.repeated, update.model.counts) == (100, {"0": 200, "1": 200})


def test_the_estimate_holds_on_a_large_table_of_few_patterns():
    update = classifier.learn("model", ratings(20_000, 0))
    scores = classifier.evaluate(update.model, ratings(5000, 1))
    assert update.estimate.accuracy == pytest.approx(scores.accuracy, abs=0.03)


def test_the_interval_is_as_wide_as_the_rarest_class_needs():
    (x, y), rows = vectors("abc", count=500, noise=0.7), [*range(505), 1000]
    _, (low, high), classes = classifier.learn("model", (x[rows], y[rows])).estimate
    assert high - low > 0.25
    assert classes == 2


def test_an_example_under_a_second_label_is_pointed_out():
    classifier.learn("model", (x := vectors("ab")[0], ["a"] * 20 + ["b"] * 20))
    with pytest.warns(DataWarning, match="2 examples are also in another class"):
        classifier.learn("model", (x[:2], ["b", "b"]))


@pytest.mark.parametrize("name", ["Red Hat", "red  hat", "red_hat", "redhat"])
def test_names_that_differ_only_by_case_or_spaces_are_pointed_out(name):
    x, _ = vectors("ab", count=1)
    classifier.learn("model", (x[:1], ["red hat"]))
    with pytest.warns(DataWarning, match="differ only in case, spaces"):
        classifier.learn("model", (x[1:], [name]))
    assert classifier.rename("model", name, "red hat").counts == {"red hat": 2}


def test_a_model_keeps_its_revision_when_the_hub_has_a_newer_one():
    origin = classifier.learn("shop", write_photos("week1", ["red"])).model.inputs.origin
    publish("facebook/dinov2-small", "vit", "b" * 40)
    assert classifier.learn("shop", write_photos("week2", ["blue"])).model.inputs.origin == origin


def test_a_backbone_may_move_but_not_change():
    folder = copy("vit", Path())
    classifier.learn("shop", write_photos("photos"), backbone=folder)
    folder = folder.rename("moved")
    with pytest.raises(InputError, match="no longer in"):
        classifier.load("shop").predict(["photos/red/0.png"])
    assert classifier.load("shop", backbone=folder).predict(["photos/red/0.png"]) == ["red"]
    edit_tensors(folder, lambda tensors: tensors.update({"vit.layernorm.bias": np.ones(8)}))
    with pytest.raises(InputError, match=r"differ in model\.safetensors"):
        classifier.learn("shop", write_photos("more", seed=1), backbone=folder)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("more", {"image_size": 8}, "at 12 pixels.* cannot take images at 8 pixels"),
        ("more", {"backbone": SAMPLES / "vit"}, "cannot take"),
        ("requests.csv", {}, "requests.csv holds text"),
        ("more", {"label_column": "kind"}, "none of the data is a table"),
        ("damaged", {}, r"1\.png"),
        (".", {}, "would be read as data"),
    ],
)
def test_data_that_does_not_suit_a_model_changes_nothing(data, options, message):
    classifier.learn("shop", write_photos("photos"))
    write_photos("more", seed=1), write_table("requests.csv", REQUESTS)
    damaged = Path(write_photos("damaged", seed=2), "red/1.png")
    damaged.write_bytes(damaged.read_bytes()[:200])
    stored = Path("shop/classifier.npz").read_bytes()
    with pytest.raises(InputError, match=message):
        classifier.learn("shop", data, **options)
    assert Path("shop/classifier.npz").read_bytes() == stored


def test_evaluation_gives_recalls_and_confusions_and_says_what_flatters_it():
    model = classifier.learn("model", train := vectors("abc")).model
    tested = np.eye(5)[[0, 0, 0, 1, 1, 2]], ["a", "b", "b", "b", "c", "z"]
    with pytest.warns(DataWarning, match="lacks the classes .'z'"):
        scores = classifier.evaluate(model, tested)
    assert scores.accuracy == 2 / 6
    assert scores.recalls == {"a": 1, "b": 1 / 3, "c": 0, "z": 0}
    assert list(scores.confusions.items()) == [(("b", "a"), 2), (("c", "b"), 1), (("z", "c"), 1)]
    with pytest.warns(DataWarning, match="learnt from 60 of these 60"):
        classifier.evaluate(model, train)


def test_a_file_is_never_in_memory_whole():
    def peak(count):
        x = np.random.default_rng(count).normal(size=(count, 100)).astype(np.float32)
        np.savez_compressed("data.npz", x=x, y=np.arange(count) % 2)
        tracemalloc.start()
        classifier.learn(f"model{count}", "data.npz")
        largest = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return largest

    peak(3001)  # Compiles.
    assert peak(20_000) - peak(4000) < 16_000 * 100 * 4 / 4
