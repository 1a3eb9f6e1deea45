"""Data as people keep it gives the same data set as a clean copy, or a message with the cause."""

import io
import unicodedata
import zipfile

import jax
import numpy as np
import pytest
from PIL import Image

from jaxcl._data.forms import convert_inputs
from jaxcl.benchmarks import make_dataset, make_stream, read_dataset

pytestmark = pytest.mark.filterwarnings("error")

RNG = np.random.default_rng(0)
# Few colours, so that a palette holds them.
COLOUR = RNG.choice(np.uint8([0, 90, 255]), (2, 12, 10, 8, 3))
GREY, FLAT = COLOUR[..., 0], COLOUR.reshape(2, 12, -1)
LABELS = np.arange(12) // 4


def dataset(x=COLOUR, y=LABELS, **options):
    return make_dataset(x[0], y, x[1], y, **options)


def test_clean_arrays_are_taken_as_they_are():
    colour, grey = dataset(), dataset(GREY)
    np.testing.assert_array_equal(colour.train.images, COLOUR[0], strict=True)
    np.testing.assert_array_equal(grey.test.images, GREY[1][..., None], strict=True)
    np.testing.assert_array_equal(colour.test.labels, LABELS)
    assert colour.classes == (0, 1, 2)
    assert np.shares_memory(colour.train.images, COLOUR)


PIXELS = {
    "float64 to 1": lambda x: x / 255,
    "float32 to 1": lambda x: x.astype(np.float32) / 255,
    "float16 to 1": lambda x: (x / 255).astype(np.float16),
    "floats to 255": lambda x: x.astype(np.float32),
    "int64": lambda x: x.astype(np.int64),
    "lists": lambda x: x.tolist(),
    "another kind in each part": lambda x: (x[0] / 255, x[1]),
}


@pytest.mark.parametrize("kind", PIXELS)
@pytest.mark.parametrize("x", [COLOUR, GREY, GREY.reshape(2, 12, -1)], ids=["rgb", "grey", "flat"])
def test_pixels_of_any_kind(kind, x):
    ours, clean = dataset(PIXELS[kind](x)), dataset(x)
    assert (ours.fingerprint, ours.form.is_pixels) == (clean.fingerprint, True)


@pytest.mark.parametrize(
    ("x", "clean"),
    [
        (np.moveaxis(COLOUR, 4, 2), COLOUR),
        (np.concatenate([COLOUR, np.full_like(GREY[..., None], 255)], axis=-1), COLOUR),
        (COLOUR.astype(np.uint16) * 257, COLOUR),
        (GREY[..., None], GREY),
        (GREY[:, :, None], GREY),
        (np.stack([GREY] * 3, axis=-1), GREY),
    ],
    ids=["first", "opaque", "16 bits", "one last", "one first", "grey as rgb"],
)
def test_channels_anywhere(x, clean):
    assert dataset(x).checksum == dataset(clean).checksum


def test_unclear_channels_are_settled_by_the_flag():
    x = RNG.integers(0, 256, (2, 12, 6, 8, 8), np.uint8)
    with pytest.raises(ValueError, match="--channels=first or --channels=last"):
        dataset(x)
    assert dataset(x, channels="first").form.shape == (8, 8, 6)
    assert dataset(x, channels="last").form.shape == (6, 8, 8)


def test_an_example_is_scaled_as_the_training_data_was_whatever_its_batch():
    for bright, dark, expected in [(np.uint16(257), np.uint16(200), 200 / 257), (1.0, 0.8, 0.8)]:
        form = dataset(GREY * bright).form
        with pytest.warns(UserWarning, match="Check that both are on the same scale"):
            converted = convert_inputs("x", np.full((1, 10, 8), dark), form)
        np.testing.assert_allclose(converted, expected, 1e-6)
    ratings = dataset(RNG.integers(0, 6, (2, 12, 3)) / 5).form
    low, high = (convert_inputs("x", np.full((1, 3), value), ratings) for value in (1.4, 2.8))
    np.testing.assert_allclose(high, 2 * low)


def test_embeddings_with_a_spare_axis_stay_whole():
    x = RNG.normal(size=(2, 12, 512))
    for spare in (x[:, :, None], x[..., None]):
        assert dataset(spare).fingerprint == dataset(x).fingerprint


def test_other_class_names_or_shapes_make_another_run():
    others = dataset(GREY), dataset(GREY, LABELS + 10), dataset(GREY.reshape(2, 12, -1))
    assert len({other.fingerprint for other in others}) == 3


def test_values_that_are_no_bytes_lose_nothing():
    for x in (
        RNG.normal(size=(2, 12, 5)),
        RNG.normal(size=(2, 12, 8, 8, 1)),
        RNG.random((2, 12, 5)),
    ):
        np.testing.assert_allclose(dataset(x).test.images, x[1], rtol=1e-6)
    twelve_bits = RNG.integers(0, 4096, (2, 12, 8, 8, 1), np.uint16)
    np.testing.assert_allclose(dataset(twelve_bits).test.images, twelve_bits[1] / 257, rtol=1e-6)


@pytest.mark.parametrize(
    ("y", "classes"),
    [
        (LABELS + 1, (1, 2, 3)),
        (np.array([-1, 7, 1000])[LABELS], (-1, 7, 1000)),
        (LABELS.astype(np.float32), (0, 1, 2)),
        (LABELS[:, None], (0, 1, 2)),
        (np.eye(3)[LABELS], (0, 1, 2)),
        (np.eye(5, dtype=bool)[2 * LABELS], (0, 2, 4)),
        (np.array(["ant", "Bee", "émeu"])[LABELS], ("ant", "Bee", "émeu")),
        (np.array([b"2", b"10", b"11"])[LABELS], ("2", "10", "11")),
        (np.array(["a", "b", "c"], object)[LABELS, None], ("a", "b", "c")),
    ],
    ids=[
        "from 1",
        "gaps",
        "floats",
        "column",
        "one-hot",
        "one-hot gaps",
        "text",
        "bytes",
        "objects",
    ],
)
def test_labels_of_any_kind(y, classes):
    assert (dataset(y=y).checksum, dataset(y=y).classes) == (dataset().checksum, classes)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"y_train": LABELS[:9]}, r"y_train has the shape \(9,\), but there are 12 examples"),
        ({"y_train": LABELS / 2}, r"y_train\[4\] is 0.5"),
        ({"y_train": np.ones((12, 3))}, "row 0 is not one-hot"),
        ({"y_train": 0 * LABELS}, "only the class 0"),
        ({"y_test": LABELS + 1}, "has the label 3, but the classes trained on are 0, 1, 2"),
        ({"y_test": None}, "both x_test and y_test"),
        ({"x_test": COLOUR[1].reshape(12, -1)}, r"x_test has the shape \(12, 240\)"),
        ({"x_test": COLOUR[1] / 64 - 2}, "x_test runs from -2 to 1.98, but the training data were"),
        ({"x_train": COLOUR[0] / 64 - 2}, "x_test runs from 0 to 255, but .* values of up to 2"),
        ({"x_train": COLOUR[0] / 255, "x_test": COLOUR[1] / 1}, "were pixels from 0 to 1"),
        ({"x_train": COLOUR[0] / 1, "x_test": COLOUR[1] / 255}, "were pixels from 0 to 255"),
        ({"x_train": FLAT[0] / 256, "x_test": FLAT[1]}, "x_test runs from 0 to 255, but"),
        ({"x_train": FLAT[0]}, r"but the examples were \(240,\)"),
        ({"x_test": np.moveaxis(COLOUR[1, 0], 2, 0)}, "One image needs a leading axis"),
        ({"x_test": COLOUR[1, 0]}, "One image needs a leading axis"),
        (
            {"x_train": RNG.random((12, 128, 9))},
            "shrink to 32 × 2. Keep them whole with --image_size=128",
        ),
        ({"x_train": 0 * COLOUR[0]}, "Every value of x_train is 0"),
        ({"y_train": np.array(["a", "b", np.nan], object)[LABELS]}, r"\[8\] is nan: a missing"),
        ({"y_train": np.array(["a", "b", -1], object)[LABELS]}, "Are some labels missing"),
        ({"y_train": np.array(["a", "", "c"])[LABELS]}, r"y_train\[4\] is '': a missing label"),
        (
            {"x_train": np.where(np.eye(12)[5][:, None], np.nan, 1)},
            "Example 5 of x_train holds NaN",
        ),
        ({"x_train": [GREY[0, 0], GREY[0, 0, 1:]]}, "differ in shape"),
        ({"x_train": COLOUR[0, :0]}, "x_train must be numbers"),
    ],
)
def test_unusable_arrays_are_refused(change, cause):
    arrays = {"x_train": COLOUR[0], "y_train": LABELS, "x_test": COLOUR[1], "y_test": LABELS}
    with pytest.raises(ValueError, match=cause):
        make_dataset(**arrays | change)


def test_without_test_data_a_fifth_of_each_class_is_held_out():
    held = make_dataset(np.arange(30.0)[:, None], np.arange(30) // 20)
    assert np.bincount(held.test.labels).tolist() == [4, 2]
    assert sorted([*held.train.images[:, 0], *held.test.images[:, 0]]) == list(range(30))
    with pytest.raises(ValueError, match="The class 'rare' has one example"):
        make_dataset(np.eye(3), ["a", "a", "rare"])


@pytest.mark.parametrize(
    "keys",
    [
        "x_train y_train x_test y_test",
        "X_train Y_train X_test y_test",
        "train_images train_labels val_images val_labels",
    ],
)
def test_the_usual_names_in_an_npz_file(keys, tmp_path):
    arrays = dict(zip(keys.split(), (COLOUR[0], LABELS, COLOUR[1], LABELS), strict=True))
    np.savez_compressed(tmp_path / "my dätä.npz", **arrays)
    assert read_dataset(tmp_path / "my dätä.npz").checksum == dataset().checksum


@pytest.mark.parametrize(
    ("split", "source"),
    [
        ("test", "data.npz"),
        ("val", "data.npz, tested on its validation part"),
        ("train", "data.npz, with a fifth held out for testing"),
    ],
)
def test_the_source_keeps_the_wording_of_stored_results(split, source, tmp_path):
    arrays = {"x_train": COLOUR[0], "y_train": LABELS}
    np.savez(tmp_path / "data.npz", **arrays | {f"x_{split}": COLOUR[1], f"y_{split}": LABELS})
    assert read_dataset(tmp_path / "data.npz").source == source


def test_bad_npz_files_are_named(tmp_path):
    path = tmp_path / "data.npz"

    def refuses(cause):
        with pytest.raises(ValueError, match=cause) as caught:
            read_dataset(path)
        assert str(path) in str(caught.value)
        assert "\n" not in str(caught.value)

    np.savez(path, COLOUR[0], LABELS)
    refuses(r"lacks x_train and y_train, and has \['arr_0', 'arr_1'\]")
    np.savez(path, x_train=COLOUR[0], y_train=LABELS, x_test=COLOUR[1])
    with pytest.warns(UserWarning, match=r"no labelled test split. \['x_test'\] are not read"):
        assert len(read_dataset(path).test.labels) == 3
    np.savez(path, x_train=COLOUR[0], X_train=COLOUR[1], y_train=LABELS)
    refuses("one array of inputs and one of labels")
    np.savez(path, x_train=COLOUR[0], y_train=LABELS.astype(object))
    refuses(r"y_train holds pickled Python objects.*astype\(str\)")
    np.savez(path, X=COLOUR[0], y=LABELS)
    assert len(read_dataset(path).test.labels) == 3
    whole = path.read_bytes()
    path.write_bytes(whole[:-30])
    refuses("not a zip file")
    path.write_bytes(whole[:1000] + bytes([whole[1000] ^ 1]) + whole[1001:])
    refuses("Bad CRC")
    header = io.BytesIO()
    claim = {"descr": "|u1", "fortran_order": False, "shape": (10**7, 10**7)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("x_train.npy", header.getvalue())
        archive.writestr("y_train.npy", header.getvalue())
    refuses(r"x_train claims the shape \(10000000, 10000000\)")


def save_plainly(pixels, path):
    Image.fromarray(pixels).save(path.with_suffix(".png"))


def write_folders(root, x=COLOUR, *, parts=("train", "test"), classes="abc", save=save_plainly):
    """Every other image is saved by `save`."""
    for part, images in zip(parts, x, strict=False):
        for index, (image, label) in enumerate(zip(images, LABELS, strict=True)):
            (folder := root / part / classes[label]).mkdir(parents=True, exist_ok=True)
            (save if index % 2 else save_plainly)(image, folder / f"image {index}")
    return root


def save_turned(pixels, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(pixels)).save(path.with_suffix(".png"), exif=exif)


def save_white_as_transparent(pixels, path):
    is_white = (pixels == 255).all(axis=2, keepdims=True)
    save_plainly(np.dstack([pixels * ~is_white, np.uint8(255) * ~is_white]), path)


SAVERS = {
    "upper case": lambda x, path: Image.fromarray(x).save(path.with_suffix(".PNG")),
    "bmp": lambda x, path: Image.fromarray(x).save(path.with_suffix(".bmp")),
    "tiff": lambda x, path: Image.fromarray(x).save(path.with_suffix(".TIF")),
    "palette": lambda x, path: Image.fromarray(x).quantize(27).save(path.with_suffix(".png")),
    "rgba": save_white_as_transparent,
    "larger": lambda x, path: save_plainly(
        x.repeat(2, 0).repeat(2, 1) if path.name[-1] == "3" else x, path
    ),
    "exif": save_turned,
}


@pytest.mark.parametrize("kind", SAVERS)
def test_image_files_of_any_kind(kind, tmp_path):
    assert read_dataset(write_folders(tmp_path, save=SAVERS[kind])).checksum == dataset().checksum


@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)], ids=["8 bits", "16 bits"])
def test_grey_files_alone_and_among_colour(scale, tmp_path):
    def save(pixels, path):
        save_plainly(pixels[..., 0] * scale, path)

    mixed, grey = COLOUR.copy(), np.stack([GREY] * 3, axis=-1)
    mixed[:, 1::2] = grey[:, 1::2]
    for name, x in (("mixed", mixed), ("grey", grey)):
        assert (
            read_dataset(write_folders(tmp_path / name, x, save=save)).checksum
            == dataset(x).checksum
        )


def test_large_images_are_shrunk_alike_from_files_and_arrays(tmp_path):
    large = COLOUR.repeat(8, axis=2).repeat(8, axis=3)
    assert read_dataset(write_folders(tmp_path, large)).form.shape == (32, 26, 3)
    assert read_dataset(tmp_path).checksum == dataset(large).checksum
    assert read_dataset(tmp_path, image_size=10).checksum == dataset().checksum


@pytest.mark.parametrize(
    "parts",
    [("Train", "val"), ("set/TRAINING", "set/Test"), ("seg_train/seg_train", "seg_test/seg_test")],
)
def test_names_and_system_files_in_folders(parts, tmp_path):
    classes = ("blue tit", "émeu 2", "émeu 10")
    write_folders(tmp_path, parts=parts, classes=classes)
    # macOS keeps accents apart from their letters.
    test = tmp_path / parts[1]
    (test / classes[1]).rename(test / unicodedata.normalize("NFD", classes[1]))
    for folder in (tmp_path, test, test / classes[0]):
        (folder / "__MACOSX" / "a").mkdir(parents=True)
        for name in (".DS_Store", "Thumbs.db", "._image 1.png", "__MACOSX/a/image 1.png"):
            (folder / name).write_bytes(b"litter")
    found = read_dataset(tmp_path)
    assert (found.checksum, found.classes) == (dataset().checksum, classes)


def test_class_folders_without_parts_and_a_class_named_train(tmp_path):
    found = read_dataset(write_folders(tmp_path, parts=(".",), classes=("car", "plane", "train")))
    assert found.classes == ("car", "plane", "train")
    assert found.checksum == make_dataset(COLOUR[0], LABELS).checksum


def test_nothing_is_left_unread_in_silence(tmp_path):
    write_folders(tmp_path, parts=("train", "val"))
    (tmp_path / "test" / "images").mkdir(parents=True)
    for name in ("test/images/unlabelled.png", "train/stray.png", "train/a/photo.heic"):
        (tmp_path / name).touch()
    with pytest.warns(UserWarning, match="read") as caught:
        assert read_dataset(tmp_path).checksum == dataset().checksum
    for name, warning in zip(("test is not read", "photo.heic", "stray.png"), caught, strict=True):
        assert name in str(warning.message)


def test_classes_that_look_like_parts_draw_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="not a/ and b/ in each of them"):
        assert read_dataset(write_folders(tmp_path, parts=("one", "two"))).classes == ("one", "two")


def test_bad_folders_are_named(tmp_path):
    def refuses(cause, folder=tmp_path):
        with pytest.raises(ValueError, match=cause):
            read_dataset(folder)

    write_folders(tmp_path)
    refuses("needs a sub-folder of images for each class", tmp_path / "train" / "a")
    (tmp_path / "test" / "c").rename(tmp_path / "test" / "C_")
    refuses("has the label 'C_', but the classes trained on are 'a', 'b', 'c'")
    image = tmp_path / "train" / "b" / "image 5.png"
    image.write_bytes(image.read_bytes()[:80])
    refuses("Cannot read .*image 5.png")
    (tmp_path / "train" / "d").mkdir()
    refuses("The class .*d is empty")


def test_classes_that_do_not_divide_are_assigned_whole():
    x, y = RNG.normal(size=(70, 3)) * [1, 1e3, 0] + [0, 5, 7], np.arange(70) % 7
    stream = make_stream(make_dataset(x, y, x, y), tasks=3, width=1)
    assert "Tasks: 0, 1, 2 | 3, 4 | 5, 6." in stream.choices
    train, test, validation = stream.tasks[1]()
    assert (train.size, test.size, validation.size) == (18, 20, 2)
    logits = np.asarray(jax.jit(test.apply_fn)(stream.params, test.inputs))
    assert logits[:, 2].max() < -1e29 < logits[:, :2].min()
    mean, std = 255 * np.array(stream.scenario.model.normalizations[0])
    np.testing.assert_allclose([mean, std], [x.mean(axis=0), [*x.std(axis=0)[:2], 7]], rtol=1e-5)
    with pytest.raises(ValueError, match="7 make at most --tasks=3"):
        make_stream(make_dataset(x, y), tasks=4)


@pytest.fixture(scope="module")
def permuted_stream():
    """A stream of colour images that are sorted by class. It is shared, to compile it once."""
    x = np.random.default_rng(0).integers(0, 256, (200, 10, 8, 3), np.uint8)
    y = np.arange(200) // 20
    return make_stream(make_dataset(x, y, x, y), scenario="permute", width=1)


def test_the_network_suits_the_data(permuted_stream):
    def network(x, **options):
        return make_stream(dataset(x), tasks=1, width=1, **options).choices[2]

    assert network(COLOUR).startswith("Network: convnet")
    assert network(GREY.reshape(2, 12, -1)).startswith("Network: mlp")
    assert "one shared head" in permuted_stream.choices[2]
    with pytest.raises(ValueError, match="Unknown setting 'epochs'"):
        network(COLOUR, epochs=1)


def test_validation_is_drawn_at_random_from_data_that_is_sorted_by_class(permuted_stream):
    assert len(set(permuted_stream.tasks[0]().train.labels.tolist())) == 10
