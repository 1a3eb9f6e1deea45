"""A checkpoint is read rightly, or refused with the name of what is not implemented."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxcl import pretrained
from jaxcl.errors import InputError
from tests.pretrained.stand_ins import SAMPLES, copy, edit_json, edit_tensors, publish

KERNEL = "vit.encoder.layer.0.intermediate.dense.weight"


@pytest.mark.parametrize(
    ("sample", "file", "setting", "value"),
    [
        ("vit", "config.json", "model_type", "swin"),
        ("vit", "config.json", "hidden_act", "quick_gelu"),
        ("vit", "config.json", "quantization_config", {"load_in_8bit": True}),
        ("vit", "config.json", "auto_map", {"AutoModel": "own.Model"}),
        ("vit", "config.json", "patch_size", [4, 2]),
        ("dinov2", "config.json", "use_swiglu_ffn", True),
        ("vit", "preprocessor_config.json", "image_processor_type", "ConvNextImageProcessor"),
        ("vit", "preprocessor_config.json", "size", {"height": 12, "width": 8}),
        ("vit", "preprocessor_config.json", "do_normalize", False),
        ("bert_mean", "config.json", "position_embedding_type", "relative_key"),
        ("bert_mean", "config.json", "is_decoder", True),
        ("bert_mean", "1_Pooling/config.json", "pooling_mode", "weightedmean"),
        ("bert_mean", "config_sentence_transformers.json", "default_prompt_name", "query"),
        ("bert_mean", "tokenizer_config.json", "truncation_side", "left"),
    ],
)
def test_a_setting_that_is_not_implemented_is_named(sample, file, setting, value, tmp_path):
    folder = copy(sample, tmp_path)
    edit_json(folder / file, **{setting: value})
    with pytest.raises(InputError, match=f"{file} has {setting}="):
        pretrained.load(folder)


def test_a_further_module_of_sentence_transformers_is_named(tmp_path):
    path = copy("bert_cls", tmp_path) / "modules.json"
    dense = {"path": "2_Dense", "type": "sentence_transformers.models.Dense"}
    path.write_text(json.dumps([*json.loads(path.read_bytes()), dense]))
    with pytest.raises(InputError, match="'Dense'"):
        pretrained.load(path.parent)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.update({KERNEL: t[KERNEL].astype(np.int8)}), f"{KERNEL}.* is int8"),
        (lambda t: t.update({KERNEL: t[KERNEL][:5]}), f"{KERNEL}.* has the shape"),
        (lambda t: t.update({KERNEL: t[KERNEL] * np.nan}), f"{KERNEL}.* NaN"),
        (lambda t: t.update({f"{KERNEL}_scale": t[KERNEL] * 1}), f"implement: {KERNEL}_scale"),
        (lambda t: t.update({"vit.embeddings.register_tokens": np.ones(8)}), "register_tokens"),
        (lambda t: t.pop(KERNEL), "no tensor for .*blocks.0.fc1.weight"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(change, message, tmp_path):
    edit_tensors(folder := copy("vit", tmp_path), change)
    with pytest.raises(InputError, match=message):
        pretrained.load(folder)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_weights_are_read_as_float32(dtype, tmp_path):
    tensor = load_file(SAMPLES / "vit" / "model.safetensors")[KERNEL].astype(dtype)
    edit_tensors(folder := copy("vit", tmp_path), lambda t: t.update({KERNEL: tensor}))
    kernel = pretrained.load(folder).blocks[0].fc1.kernel[...]
    np.testing.assert_array_equal(kernel, tensor.astype(np.float32).T, strict=True)


def test_only_the_shards_of_the_index_are_read(tmp_path):
    folder = copy("dinov2", tmp_path)
    stray = {"layernorm.bias": np.full(8, 9, np.float32)}
    save_file(stray, folder / "zz_old.safetensors")
    loaded, original = pretrained.load(folder), pretrained.load(SAMPLES / "dinov2")
    np.testing.assert_array_equal(loaded.norm.bias[...], original.norm.bias[...])
    assert loaded.origin.digests == original.origin.digests
    save_file(stray, folder / "model.safetensors")
    with pytest.raises(InputError, match=r"both model\.safetensors and an index"):
        pretrained.load(folder)


def test_an_index_cannot_name_a_file_outside_its_folder(tmp_path):
    folder = copy("dinov2", tmp_path)
    edit_json(folder / "model.safetensors.index.json", weight_map={"x": "../x.safetensors"})
    with pytest.raises(InputError, match="outside its folder"):
        pretrained.load(folder)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize("is_absent", [False, True])
def test_a_damaged_or_absent_file_is_named(file, is_absent, tmp_path):
    path = copy("bert_mean", tmp_path) / file
    if is_absent:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(InputError, match=file):
        pretrained.load(path.parent)


@pytest.mark.parametrize(
    ("sample", "options", "message"),
    [
        ("vit", {"image_size": 10}, "multiple of 4"),
        ("vit", {"image_size": 100_000}, "image_size"),
        ("vit", {"revision": "main"}, "is a folder"),
        ("bert_mean", {"image_size": 8}, "reads text"),
    ],
)
def test_options_that_do_not_suit_the_model_are_refused(sample, options, message):
    with pytest.raises(InputError, match=message):
        pretrained.load(SAMPLES / sample, **options)


@pytest.mark.usefixtures("hub")
def test_a_cached_model_loads_by_its_name_and_revision():
    name = "facebook/dinov2-small"
    publish(name, "vit", "b" * 40)
    newest, older = pretrained.load(name), pretrained.load(name, revision="a" * 40)
    assert (newest.origin.name, newest.origin.revision) == (name, "b" * 40)
    assert older.origin.digests == pretrained.load(SAMPLES / "dinov2").origin.digests


@pytest.mark.usefixtures("hub")
def test_without_a_network_or_a_cached_model_the_error_says_what_to_do():
    with pytest.raises(InputError, match="hf download some/model --local-dir"):
        pretrained.load("some/model")
