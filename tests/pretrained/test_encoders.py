"""The encoders compute what transformers and sentence-transformers did, in samples/outputs.npz."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from PIL import Image

import jaxcl
from jaxcl import pretrained
from jaxcl.errors import InputError
from tests.common import relative_change, unrounded
from tests.compilations import compilations
from tests.pretrained.stand_ins import SAMPLES, copy, edit_json
from tests.pretrained.write_samples import IMAGE_MODELS, OTHER_SIZE, TEXT_MODELS, TEXTS, images

EXPECTED = dict(np.load(SAMPLES / "outputs.npz"))


@pytest.mark.parametrize("size", [None, OTHER_SIZE])
@pytest.mark.parametrize("name", IMAGE_MODELS)
def test_images_give_the_states_of_transformers(name, size):
    model = pretrained.load(SAMPLES / name, image_size=size)
    expected = EXPECTED[f"{name}_resized" if size else name]
    states = jax.jit(unrounded(model.hidden_states))(model.preprocess(images()))
    np.testing.assert_allclose(states, expected, atol=1e-4)
    np.testing.assert_allclose(model.embed(images()), expected[:, 0], atol=1e-4)


def test_the_mean_of_the_patches_leaves_out_the_registers():
    model = pretrained.load(SAMPLES / "dinov2_registers", with_patches=True)
    states = EXPECTED["dinov2_registers"]
    expected = np.hstack([states[:, 0], states[:, 3:].mean(axis=1)])
    np.testing.assert_allclose(model.embed(images()), expected, atol=1e-4)
    assert model.width == 16


def test_a_file_a_pillow_image_and_an_array_are_the_same_image(tmp_path):
    model, array = pretrained.load(SAMPLES / "vit"), images()[0]
    turned = Image.fromarray(array).transpose(Image.Transpose.ROTATE_90)
    exif = Image.Exif()
    exif[0x0112] = 6  # A camera's note that the image must be turned back.
    turned.save(tmp_path / "turned.png", exif=exif)
    batch = model.preprocess([array, Image.fromarray(array), tmp_path / "turned.png"])
    np.testing.assert_array_equal(batch, np.stack([batch[0]] * 3))


def test_without_cropping_the_edges_count():
    image = images()[0]
    edged = np.concatenate([255 - image[:, :2], image[:, 2:]], axis=1)
    for crop in (True, False):
        first, second = pretrained.load(SAMPLES / "dinov2", crop=crop).preprocess([image, edged])
        assert np.array_equal(first, second) == crop


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_texts_give_the_features_of_sentence_transformers(name):
    model = pretrained.load(SAMPLES / name)
    np.testing.assert_allclose(model.embed(TEXTS), EXPECTED[name], atol=1e-4)
    together = jax.jit(unrounded(model))(model.preprocess(TEXTS))
    np.testing.assert_allclose(together, EXPECTED[name], atol=1e-4)


def test_a_tokenizers_own_truncation_and_padding_are_ignored(tmp_path):
    folder = copy("bert_plain", tmp_path)
    padding = {"strategy": {"Fixed": 33}, "direction": "Left", "pad_id": 1, "pad_type_id": 0}
    truncation = {"max_length": 4, "strategy": "LongestFirst", "stride": 0}
    padding |= {"pad_token": "[PAD]"}
    edit_json(folder / "tokenizer.json", truncation=truncation, padding=padding)
    features = pretrained.load(folder).embed(TEXTS)
    np.testing.assert_allclose(features, EXPECTED["bert_plain"], atol=1e-4)


def test_texts_of_every_length_compile_only_a_few_programs():
    model = pretrained.load(SAMPLES / "bert_plain")
    with compilations() as names:
        features = model.embed(["cat " * length for length in range(50)])
    assert len(names) <= 6
    assert len(np.unique(features.round(4), axis=0)) == model.max_length - 1


@pytest.mark.parametrize(
    ("name", "inputs", "message"),
    [
        ("bert_mean", "a cat", "list of strings"),
        ("bert_mean", ["a cat", None], "list of strings"),
        ("vit", [np.zeros((4, 4, 3))], "uint8"),
        ("vit", ["absent.png"], "absent.png"),
        ("dinov2", [np.zeros((1, 500, 3), np.uint8)], "times as long"),
    ],
)
def test_other_inputs_are_refused(name, inputs, message):
    with pytest.raises(InputError, match=message):
        pretrained.load(SAMPLES / name).embed(inputs)


@pytest.mark.parametrize("name", ["dinov2_registers", "bert_cls"])
def test_an_encoder_can_be_protected(name):
    model = pretrained.load(SAMPLES / name, image_size=4 if name in IMAGE_MODELS else None)
    inputs = images() if name in IMAGE_MODELS else ["cat", "dog", "a dog."]
    old, new = model.preprocess(inputs[:1]), model.preprocess(inputs[1:])
    graph, start = nnx.split(model)
    apply_fn = unrounded(lambda params, batch: nnx.merge(graph, params)(batch))
    moments = jaxcl.collect_moments(apply_fn, start, [old])
    spaces = jaxcl.principal_subspaces(moments, energy=1.0, previous=None)
    assert sum(path.startswith("blocks") for path in spaces.ranks) == 12
    optimizer = jaxcl.constrain(jaxcl.project_gradients(spaces), optax.adam(0.05))
    gradients = jax.jit(jax.grad(lambda params: apply_fn(params, new)[:, 0].sum()))(start)
    updates, _ = jax.jit(optimizer.update)(gradients, optimizer.init(start), start)
    params, run = optax.apply_updates(start, updates), jax.jit(apply_fn)
    assert relative_change(run(params, old), run(start, old)) < 1e-4
    assert relative_change(run(params, new), run(start, new)) > 1e-2
