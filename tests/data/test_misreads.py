"""Layouts, shapes and values that could be taken for something else are right, or are named."""

import gzip
import itertools
import textwrap

import numpy as np
import pytest
from PIL import Image

from jaxcl._data.forms import convert_inputs
from jaxcl._data.image_files import read_images, typical_size
from jaxcl._data.user.domains import align_domains
from jaxcl._utils.images import read_size
from jaxcl.benchmarks import make_dataset, read_dataset
from tests.made_up import save_image, write_dataset

pytestmark = pytest.mark.filterwarnings("error")

RNG = np.random.default_rng(0)
LABELS = np.arange(12) % 3


def noise(*shape):
    return RNG.integers(0, 256, shape, np.uint8)


def fill(root, *folders):
    for folder in folders:
        for index in range(3):
            save_image(root / folder / f"{index}.png", noise(8, 8, 3))
    return root


@pytest.mark.parametrize(
    "folders",
    [
        "day/images/cat day/images/dog night/images/cat night/images/dog",
        "train/day/cat train/day/dog train/night/cat train/night/dog test/day/cat test/night/cat",
        "day/cat day/dog day/fox night/Cat night/Dog",
        "day/cat day/dog night/cat",
        "day/train/cat day/test/dog night/train/cat night/test/dog",
        "day/cat/images day/dog/images night/cat/images night/dog/images",
        "day/cat/clip1 day/dog/clip2 night/cat/clip3 night/dog/clip4",
        "day/train/images day/test/images night/train/images night/test/images",
        "day/images/cat day/images/dog night/cat/clip1",
    ],
)
def test_domains_in_the_place_of_classes_draw_a_warning(folders, tmp_path):
    with pytest.warns(UserWarning, match="--scenario=domains"):
        assert read_dataset(fill(tmp_path, *folders.split())).classes == ("day", "night")


@pytest.mark.parametrize(
    "folders",
    [
        "cat/images dog/images",
        "cat/lion cat/lynx dog/fox dog/wolf",
        "cat/lion/images cat/lynx/images dog/fox/images dog/wolf/images",
        "cat/raw/images dog/raw/images",
    ],
)
def test_classes_with_folders_of_their_own_draw_none(folders, tmp_path):
    assert read_dataset(fill(tmp_path, *folders.split())).classes == ("cat", "dog")


@pytest.mark.parametrize("folders", ["part0 part1", "images/part0 images/part1", "train/0 train/1"])
def test_a_labels_file_beside_shards_is_named(folders, tmp_path):
    (fill(tmp_path, *folders.split()) / "labels.csv").write_text("file,label\n")
    with pytest.warns(UserWarning, match="labels.csv is not read.*labels are the folders' names"):
        read_dataset(tmp_path)


@pytest.mark.parametrize(
    ("link", "target", "cause"),
    [
        ("fox", "unmounted", "fox is a broken link"),
        ("fox", "fox", "fox is a broken link"),
        ("cat/more", "../gone", "more is a broken link"),
        ("all", ".", "all is a circular link"),
        ("cat/up", "..", "up is a circular link"),
        ("cat/more", "../dog", "are the same folder"),
    ],
)
def test_links_that_would_lose_or_mix_classes_are_refused(link, target, cause, tmp_path):
    (fill(tmp_path, "cat", "dog") / link).symlink_to(target)
    with pytest.raises(ValueError, match=cause):
        read_dataset(tmp_path)


def test_a_sound_link_is_followed(tmp_path):
    (fill(tmp_path, "set/cat", "elsewhere") / "set" / "dog").symlink_to("../elsewhere")
    assert read_dataset(tmp_path / "set").classes == ("cat", "dog")


@pytest.mark.parametrize("odd", [[(1, 1), (1, 1)], [(400, 20)], [(20, 400)]])
def test_odd_files_do_not_decide_the_size(odd, tmp_path):
    for index, size in enumerate([(side, side + 10) for side in range(15, 26)] + odd):
        save_image(tmp_path / "ab"[index % 2] / f"{index}.png", noise(*size))
    np.testing.assert_allclose(read_dataset(tmp_path).form.shape, (20, 30, 1), atol=1)


@pytest.mark.parametrize(("spacers", "photos"), [(6, 14), (2, 5), (16, 4)])
def test_small_files_do_not_cost_the_others_their_detail(spacers, photos, tmp_path):
    for index in range(photos):
        save_image(tmp_path / "ab"[index % 2] / f"photo{index}.png", noise(40 + index, 60))
    for index in range(spacers):
        save_image(tmp_path / "ab"[index % 2] / f"spacer{index}.png", noise(1, 1))
    np.testing.assert_allclose(read_dataset(tmp_path).form.shape, (23, 32, 1), atol=2)


def test_wide_and_tall_images_both_keep_their_detail():
    assert typical_size([(8, 32)] * 8 + [(32, 8)] * 2, longest=32) == (32, 32)


def test_sizes_that_differ_only_above_the_limit_draw_no_warning():
    sizes = [(48, 64)] * 4 + [(900, 1200)] * 3 + [(1200, 900)] * 3
    assert typical_size(sizes, longest=32) == (24, 32)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("shape", [(10, 6), (10, 6, 3)])
def test_each_orientation_is_applied_once(suffix, shape, tmp_path):
    upright, path, exif = noise(*shape), tmp_path / f"a.{suffix}", Image.Exif()
    turned = upright.swapaxes(0, 1)
    for orientation, stored in enumerate(
        [
            upright,
            upright[:, ::-1],
            upright[::-1, ::-1],
            upright[::-1],
            turned,
            turned[::-1],
            turned[::-1, ::-1],
            turned[:, ::-1],
        ],
        start=1,
    ):
        exif[0x0112] = orientation
        Image.fromarray(stored).save(path, exif=exif)
        assert read_size(path) == (10, 6)
        assert (read_images([path], (10, 6))[0] == upright.reshape(10, 6, -1)).all()


def test_an_unsupported_format_is_named_as_the_cause(tmp_path):
    (fill(tmp_path, "cat", "dog") / "fox").mkdir()
    (photo := tmp_path / "fox" / "photo.heic").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(ValueError, match=r"cannot read, such as photo.heic. Convert them"):
        read_dataset(tmp_path)
    photo.rename(photo.with_suffix(".jpg"))
    with pytest.raises(ValueError, match=r"photo.jpg: its format is none of .* whatever its name"):
        read_dataset(tmp_path)


def test_frames_and_arrays_that_are_left_out_are_named(tmp_path):
    first, second = (Image.fromarray(noise(8, 8)) for _ in range(2))
    first.save(tmp_path / "stack.tif", save_all=True, append_images=[second])
    with pytest.warns(UserWarning, match="Only the first frame of .*stack.tif"):
        read_images([tmp_path / "stack.tif"], (8, 8))
    arrays = {f"x_{split}": noise(12, 4) for split in ("train", "val", "test")}
    np.savez(tmp_path / "a.npz", **arrays, y_train=LABELS, y_val=LABELS, y_test=LABELS)
    with pytest.warns(UserWarning, match=r"\['x_val', 'y_val'\] are not read"):
        read_dataset(tmp_path / "a.npz")


@pytest.mark.parametrize(
    "images",
    [
        noise(12, 3, 40, 40),
        np.concatenate([noise(12, 3, 8, 8), np.full((12, 1, 8, 8), 255, np.uint8)], axis=1),
        noise(12, 1, 8, 8).repeat(3, axis=1),
    ],
    ids=["shrunk", "opaque", "grey as rgb"],
)
def test_one_image_is_not_taken_for_several_in_silence(images):
    form = make_dataset(images, LABELS).form
    with pytest.warns(UserWarning, match="grey images. One image needs a leading axis"):
        convert_inputs("x", images[0], form)
    assert len(convert_inputs("x", images[:1], form)) == 1
    assert len(convert_inputs("x", images[:3, :1], form)) == 3
    assert len(convert_inputs("x", images[:5, 0], form)) == 5


def test_one_image_with_other_channels_is_refused_for_its_missing_axis():
    images = noise(12, 2, 40, 40)
    with pytest.raises(ValueError, match="One image needs a leading axis"):
        convert_inputs("x", images[0], make_dataset(images, LABELS).form)


@pytest.mark.parametrize("count", [1, 12])
def test_pixels_with_another_range_draw_a_warning(count):
    digits = noise(12, 8, 8) % 17 * (noise(12, 8, 8) < 100)
    small, large = (make_dataset(x, LABELS).form for x in (digits, 15 * digits))
    for x, form, cause in [
        (15 * digits, small, "to 240, but .* pixels from 0 to 16"),
        (digits / 16, small, "to 1, which is read as 255, but .* pixels from 0 to 16"),
        (digits, large, "to 16, but .* pixels from 0 to 240"),
    ]:
        with pytest.warns(UserWarning, match=cause):
            convert_inputs("x", np.maximum(x[:count], x.max() * np.eye(8, dtype=x.dtype)), form)
    np.testing.assert_array_equal(convert_inputs("x", digits, small)[..., 0], digits)


def test_features_on_another_scale_draw_a_warning_and_one_far_value_draws_none():
    x = np.random.default_rng(0).uniform(-1, 1, (12, 20))
    for factor in (6, 1 / 6):
        with pytest.warns(UserWarning, match="x_test runs from .* Check that both"):
            make_dataset(x, LABELS, factor * x, LABELS)
    form = make_dataset(x, LABELS).form
    assert convert_inputs("x", 5 * np.eye(20)[:1], form).max() == 5
    np.testing.assert_allclose(convert_inputs("x", x[:1] / 6, form), x[:1] / 6, rtol=1e-6)


def test_channels_that_decide_nothing_draw_a_warning(tmp_path):
    grey = noise(12, 8, 8)
    np.savez(tmp_path / "grey.npz", x=grey, y=LABELS)
    with pytest.warns(UserWarning, match="no effect on how x_train is read.*no channel axis"):
        assert make_dataset(grey, LABELS, channels="first").form.shape == (8, 8, 1)
    with pytest.warns(UserWarning, match="no effect on how .*grey.npz is read.*no channel axis"):
        read_dataset(tmp_path / "grey.npz", channels="first")
    with pytest.warns(UserWarning, match="no effect on .* its format fixes the order"):
        read_dataset(fill(tmp_path / "set", "cat", "dog"), channels="first")
    np.savez(tmp_path / "bands.npz", x=noise(12, 6, 8, 8), y=LABELS)
    assert read_dataset(tmp_path / "bands.npz", channels="first").form.shape == (8, 8, 6)


def test_one_example_on_another_scale_is_noticed():
    images = noise(400, 8, 8).astype(float)
    form = make_dataset(images, np.arange(400) % 2).form
    with pytest.warns(UserWarning, match="runs from .* to 1, but .* pixels from 0 to 255"):
        convert_inputs("x", images[:1] / images[0].max(), form)
    assert not convert_inputs("x", 0 * images[:1], form).any()
    images[7] *= 257
    with pytest.raises(ValueError, match=r"same scale. Example 7 is the largest"):
        convert_inputs("x", images, form)


@pytest.mark.parametrize(("name", "delimiter"), [("it's.csv", ","), ("table.TSV", "\t")])
def test_the_lines_that_a_table_is_answered_with_convert_it(name, delimiter, tmp_path):
    rows = ["\ufeffa b label", *(f'{i} {i}.5 "{"é#"[i % 2]}"' for i in range(10))]
    (path := tmp_path / name).write_text("\r\n".join(rows).replace(" ", delimiter), "utf-8")
    with pytest.raises(ValueError, match="is a table") as caught:
        read_dataset(path)
    code = textwrap.dedent(str(caught.value).partition("\n")[2])
    assert len(code.splitlines()) == 3
    exec(code, {})
    found = read_dataset(path.with_suffix(".npz"))
    assert found.classes == ("#", "é")
    assert sorted([*found.train.images[:, 0], *found.test.images[:, 0]]) == list(range(10))


def test_a_folder_of_idx_files_is_read(tmp_path):
    train, test = write_dataset("mnist", tmp_path, train_per_class=2, test_per_class=1)
    assert read_dataset(tmp_path / "mnist").checksum == make_dataset(*train, *test).checksum
    (tmp_path / "mnist" / "t10k-labels-idx1-ubyte.gz").unlink()
    with pytest.raises(FileNotFoundError, match="has IDX files, but not t10k-labels"):
        read_dataset(tmp_path / "mnist")


@pytest.mark.parametrize("place", [".", "raw"])
def test_whatever_lies_beside_idx_files_is_named(place, tmp_path):
    write_dataset("mnist", tmp_path, train_per_class=2, test_per_class=1)
    (root := tmp_path / "set").mkdir()
    (tmp_path / "mnist").rename(folder := root / place)
    packed = folder / "t10k-labels-idx1-ubyte.gz"
    packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
    alone = read_dataset(root)
    fill(root, "cat")
    (folder / "labels.csv").touch()
    with pytest.warns(UserWarning, match=r"cat, .*labels.csv are not read \(2 in all\).*IDX"):
        assert read_dataset(root).checksum == alone.checksum


def domain(x, y=LABELS):
    return make_dataset(x, y, x, y)


def test_domains_get_one_size_one_scale_and_one_list_of_classes():
    grey, colour = noise(12, 5, 5), noise(12, 10, 10, 3)
    names = np.array(["2", "1"])[LABELS % 2]
    with pytest.warns(UserWarning, match=r"The classes \[0\] are not in domain 2"):
        small, large = align_domains([domain(grey / 255), domain(colour, names)])
    assert small.classes == large.classes == (0, 1, 2)
    np.testing.assert_array_equal(large.train.labels, names.astype(int))
    np.testing.assert_array_equal(large.train.images, colour)
    assert (small.test.images == grey.repeat(2, 1).repeat(2, 2)[..., None]).all()


def test_the_common_form_takes_each_domains_examples_as_they_were_given():
    pixels = noise(12, 8, 8, 1)
    usual = [pixels, pixels / 1, pixels / 255]
    for wide in (pixels * np.uint16(257), pixels.astype(np.uint16)):
        for pair in itertools.permutations([*usual, wide], 2):
            form = align_domains([domain(x) for x in pair])[0].form
            for x in pair:
                np.testing.assert_array_equal(convert_inputs("x", x, form), pixels)


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (domain(RNG.normal(size=(12, 4)), LABELS + 1), r"domain 2 \(arrays\) has 3, and domain 1"),
        (domain(RNG.normal(size=(12, 5))), r"are \(4,\) and \(5,\)"),
        (domain(noise(12, 8, 8)), r"are \(4,\) and \(8, 8, 1\)"),
        (domain(RNG.normal(size=(12, 4)) * 1e3), "domain 2 .* Put both on the same scale"),
    ],
)
def test_domains_that_differ_in_kind_are_refused(other, cause):
    with pytest.raises(ValueError, match=cause):
        align_domains([domain(RNG.normal(size=(12, 4))), other])
