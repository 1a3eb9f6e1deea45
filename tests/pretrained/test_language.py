"""The language models compute what transformers did, in language_samples/outputs.npz."""

import functools
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

from jaxcl import pretrained
from jaxcl.errors import InputError
from tests.common import unrounded
from tests.pretrained.stand_ins import edit_json, edit_tensors
from tests.pretrained.write_language_samples import MESSAGES, MODELS, SAMPLES, TEXT

EXPECTED = dict(np.load(SAMPLES / "outputs.npz"))
run = jax.jit(unrounded(lambda model, *arguments: model(*arguments)))


@functools.cache
def load(name):
    model = pretrained.load(SAMPLES / name)
    model.dtype = jnp.float32
    return model


def tensors_in(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def assert_is_the_sample(model, name):
    logits = run(model, EXPECTED[f"{name}_tokens"][None])
    np.testing.assert_allclose(logits[0, :, ::9], EXPECTED[f"{name}_logits"], atol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_tokens_and_logits_are_those_of_transformers(name):
    tokenizer = load(name).tokenizer
    assert tokenizer.encode(TEXT) == EXPECTED[f"{name}_tokens"].tolist()
    assert tokenizer.decode(tokenizer.encode(TEXT)).endswith(TEXT)
    assert_is_the_sample(load(name), name)
    if name != "gpt2":
        assert tokenizer.chat(MESSAGES, prompt=True) == EXPECTED[f"{name}_chat"].tolist()


def test_the_rotary_settings_of_older_files_are_read(tmp_path):
    folder = shutil.copytree(SAMPLES / "llama3", tmp_path / "old")
    rope = json.loads((folder / "config.json").read_bytes())["rope_parameters"]
    theta = rope.pop("rope_theta")
    edit_json(folder / "config.json", rope_parameters=None, rope_scaling=rope, rope_theta=theta)
    assert pretrained.load(folder, weights=False).design == load("llama3").design


@pytest.mark.parametrize("name", ["gpt2", "qwen3"])
def test_texts_that_share_a_row_do_not_see_each_other(name):
    tokens = np.arange(2, 12).reshape(2, 5)
    together = run(load(name), tokens.reshape(1, 10), np.arange(10)[None] % 5)
    np.testing.assert_allclose(together.reshape(2, 5, -1), run(load(name), tokens), atol=1e-5)


@pytest.mark.usefixtures("cpu_precision")
@pytest.mark.parametrize("name", ["gpt2", "llama3"])
def test_generating_with_the_cache_takes_the_likeliest_tokens(name):
    prompts = [[5, 6, 7], [9, 8, 7, 6, 5]]
    for prompt, new in zip(prompts, load(name).generate(prompts, length=12), strict=True):
        logits = run(load(name), np.array([prompt + new]))[0, len(prompt) - 1 : -1, :270]
        assert logits.argmax(axis=1).tolist() == new


def test_samples_follow_the_models_own_distribution():
    model = load("llama")
    drawn = model.generate([[5]] * 4000, length=1, key=jax.random.key(0))
    expected = jax.nn.softmax(run(model, np.array([[5]]))[0, 0, :270])
    np.testing.assert_allclose(
        np.bincount(np.ravel(drawn), minlength=270) / 4000, expected, atol=0.015
    )


def test_bfloat16_and_remat_change_only_the_rounding():
    model, tokens = nnx.clone(load("qwen2")), EXPECTED["qwen2_tokens"][None]
    model.dtype, model.remat = jnp.bfloat16, True
    logits = run(model, tokens)
    assert logits.dtype == jnp.float32
    assert 1e-4 < np.abs(logits - run(load("qwen2"), tokens)).mean() < 0.05


@pytest.mark.parametrize("name", MODELS)
def test_a_written_model_has_the_tensors_and_files_that_transformers_wrote(name, tmp_path):
    load(name).save(folder := tmp_path / "copy")
    original, written = tensors_in(SAMPLES / name), tensors_in(folder)
    assert written.keys() == original.keys()
    for key, tensor in written.items():
        np.testing.assert_array_equal(tensor, original[key].astype(np.float32), strict=True)
    for file in {*(SAMPLES / name).glob("[gt]*.json"), *(SAMPLES / name).glob("*.jinja")}:
        assert (folder / file.name).read_bytes() == file.read_bytes()
    assert json.loads((folder / "config.json").read_bytes())["dtype"] == "float32"
    with pytest.raises(InputError, match="exists already"):
        load(name).save(folder)


def test_adapters_start_at_zero_and_are_merged_when_written(tmp_path):
    model, tokens = load("gpt2").with_lora(jax.random.key(0), rank=2), np.arange(9)[None]
    assert_is_the_sample(model, "gpt2")
    nnx.update(model, jax.tree.map(lambda x: x + 0.1, nnx.state(model, nnx.LoRAParam)))
    model.save(tmp_path / "merged")
    (merged := pretrained.load(tmp_path / "merged")).dtype = jnp.float32
    np.testing.assert_allclose(run(merged, tokens), run(model, tokens), atol=1e-4)
    assert np.abs(run(merged, tokens) - run(load("gpt2"), tokens)).max() > 0.1
    assert_is_the_sample(load("gpt2"), "gpt2")


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("gpt2", "activation_function", "relu"),
        ("gpt2", "architectures", ["GPT2ForSequenceClassification"]),
        ("llama", "rope_scaling", {"type": "yarn", "factor": 4}),
        ("llama", "partial_rotary_factor", 0.5),
        ("qwen2", "use_sliding_window", True),
    ],
)
def test_a_setting_that_is_not_implemented_is_named(name, setting, value, tmp_path):
    folder = shutil.copytree(SAMPLES / name, tmp_path / name)
    edit_json(folder / "config.json", **{setting: value})
    with pytest.raises(InputError, match=setting.replace("scaling", "type")):
        pretrained.load(folder)


def test_a_tied_head_may_be_stored_only_if_it_equals_the_embedding(tmp_path):
    folder, table = shutil.copytree(SAMPLES / "qwen3", tmp_path / "x"), "model.embed_tokens.weight"
    edit_tensors(folder, lambda tensors: tensors.update({"lm_head.weight": tensors[table] * 1}))
    assert pretrained.load(folder).design.is_tied
    edit_tensors(folder, lambda tensors: tensors.update({"lm_head.weight": -tensors[table]}))
    with pytest.raises(InputError, match=r"(lm_head|embed_tokens)\.weight"):
        pretrained.load(folder)


@pytest.mark.parametrize(
    "template", ["{{ messages.__class__.__mro__ }}", "{{ messages.append(1) }}", "{% if %}"]
)
def test_a_template_runs_in_the_sandbox(template, tmp_path):
    folder = shutil.copytree(SAMPLES / "llama", tmp_path / "llama")
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(InputError, match="chat template refuses"):
        pretrained.load(folder, weights=False).tokenizer.chat(list(MESSAGES))
