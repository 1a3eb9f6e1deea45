"""Image formats, bit depths and byte orders give the values that they stand for."""

import struct

import numpy as np
import pytest
from PIL import EpsImagePlugin, Image

from jaxcl._data.forms import convert_inputs
from jaxcl._data.image_files import read_images
from jaxcl._utils.images import is_image, read_size
from jaxcl.benchmarks import make_dataset, read_dataset
from jaxcl.errors import InputError

pytestmark = pytest.mark.filterwarnings("error")

RNG = np.random.default_rng(0)
LABELS = np.arange(12) % 2
LEVELS = RNG.integers(0, 2**16, (12, 8, 10), np.uint16)
RAMP = np.dstack([np.arange(256, dtype=np.uint8).reshape(16, 16)] * 3)


def write_folders(root, images, suffix):
    for index, image in enumerate(images):
        (folder := root / str(LABELS[index])).mkdir(exist_ok=True)
        Image.fromarray(image).save(folder / f"{index}{suffix}")
    return root


@pytest.mark.parametrize(
    "suffix", ["jfif", "JPE", "mpo", "apng", "pnm", "dib", "tga", "pcx", "sgi", "ico", "jp2"]
)
def test_whatever_pillow_decodes_is_read(suffix, tmp_path):
    Image.fromarray(RAMP).save(path := tmp_path / f"a.{suffix}")
    assert is_image(path)
    assert read_size(path) == (16, 16)
    np.testing.assert_allclose(read_images([path], (16, 16))[0], RAMP.astype(float), atol=4)


@pytest.mark.parametrize("suffix", ["h5", "hdf", "grib", "bufr", "wmf", "mpg", "pdf", "eps", "ps"])
def test_what_pillow_only_names_or_writes_is_no_image(suffix, tmp_path):
    assert not is_image(tmp_path / f"a.{suffix}")


def iptc_around(content):
    fields = {(3, 60): b"\1\0", (3, 20): b"\x10", (3, 30): b"\x10", (3, 120): b"\5"}
    return b"".join(
        struct.pack(">3BH", 0x1C, *tag, len(value)) + value
        for tag, value in (fields | {(8, 10): content}).items()
    )


@pytest.mark.parametrize("wrap", [bytes, iptc_around])
def test_postscript_under_another_name_never_reaches_ghostscript(wrap, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(EpsImagePlugin, "Ghostscript", lambda *arguments: calls.append(arguments))
    Image.fromarray(RAMP).save(path := tmp_path / "a.png", "EPS")
    path.write_bytes(wrap(path.read_bytes()))
    with pytest.raises(InputError, match="its format is none of"):
        read_images([path], (16, 16))
    assert not calls


@pytest.mark.parametrize("dtype", ["u1", "<u2"])
def test_a_tiff_in_which_zero_is_white_is_not_read_as_its_negative(dtype, tmp_path):
    shown, path = LEVELS[0].astype(dtype), tmp_path / "a.tif"
    Image.fromarray(~shown).save(path)
    black, white = (struct.pack("<HHIH", 262, 3, 1, value) for value in (1, 0))
    assert path.read_bytes().count(black) == 1
    path.write_bytes(path.read_bytes().replace(black, white))
    np.testing.assert_array_equal(read_images([path], (8, 10))[0, ..., 0], shown)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("bits", [10, 12, 16])
def test_16_bit_files_keep_their_levels_as_arrays_do(bits, suffix, tmp_path):
    images = LEVELS >> 16 - bits
    order = np.argsort(LABELS, kind="stable")
    found = read_dataset(write_folders(tmp_path, images, suffix))
    assert found.checksum == make_dataset(images[order], LABELS[order]).checksum


@pytest.mark.parametrize("kind", ["u2", "i2", "u4", "i4", "i8", "f2", "f4", "f8"])
def test_the_byte_order_of_an_array_does_not_matter(kind):
    x = LEVELS if kind == "u2" else LEVELS >> 8
    little, big = (make_dataset(x.astype(o + kind), LABELS.astype(o + kind)) for o in "<>")
    assert (big.fingerprint, big.form) == (little.fingerprint, little.form)
    form = make_dataset(np.uint8(LEVELS >> 8), LABELS).form
    expected = x / 257 if kind == "u2" else x
    np.testing.assert_allclose(
        convert_inputs("x", x.astype(f">{kind}"), form)[..., 0], expected, 1e-6
    )
