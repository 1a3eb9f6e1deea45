import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy.special import expit, softmax

from experiments.language.pretrained import load_model, load_tokenizer, with_lora
from tests.common import unrounded
from tests.experiments.tiny_language import GPT2, LLAMA, write_checkpoint

pytestmark = pytest.mark.slow

TOKENS = np.array([[5, 90, 5, 17, 127, 0], [1, 2, 3, 4, 5, 6]])
logits_of = jax.jit(lambda model: model(TOKENS))


def attend(queries, keys, values):
    """One head of width 8, one position at a time."""
    weights = (softmax(keys[: t + 1] @ query / 8**0.5) for t, query in enumerate(queries))
    return np.array([weight @ values[: len(weight)] for weight in weights])


def gpt2_logits(tensors, tokens):
    """One sequence through the tiny GPT-2, in float64."""
    tensors = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}

    def linear(name, x):
        return x @ tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    def norm(name, x):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-2)
        return x * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    x = tensors["wte.weight"][tokens] + tensors["wpe.weight"][: len(tokens)]
    for block in ("h.0", "h.1"):
        parts = np.hsplit(linear(f"{block}.attn.c_attn", norm(f"{block}.ln_1", x)), 12)
        x += linear(f"{block}.attn.c_proj", np.hstack([attend(*parts[h::4]) for h in range(4)]))
        y = linear(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x))
        y *= (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3))) / 2
        x += linear(f"{block}.mlp.c_proj", y)
    return norm("ln_f", x) @ tensors["wte.weight"].T


def llama_logits(tensors, tokens):
    """One sequence through the tiny Llama, in float64."""
    tensors = {k.removeprefix("model.").removesuffix(".weight"): v for k, v in tensors.items()}

    def norm(name, x):
        return x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-2) * tensors[name]

    def rotate(head):
        angles = np.outer(range(len(head)), [50 ** (-pair / 4) for pair in range(4)])
        turned = (head[:, :4] + 1j * head[:, 4:]) * np.exp(1j * angles)
        return np.hstack([turned.real, turned.imag])

    x = tensors["embed_tokens"][tokens]
    for block in ("layers.0", "layers.1"):
        y = norm(f"{block}.input_layernorm", x)
        q, k, v = (
            np.hsplit(y @ tensors[f"{block}.self_attn.{name}_proj"].T, heads)
            for name, heads in (("q", 4), ("k", 2), ("v", 2))
        )
        heads = [attend(rotate(q[h]), rotate(k[h // 2]), v[h // 2]) for h in range(4)]
        x += np.hstack(heads) @ tensors[f"{block}.self_attn.o_proj"].T
        y = norm(f"{block}.post_attention_layernorm", x)
        gate, up = (y @ tensors[f"{block}.mlp.{name}_proj"].T for name in ("gate", "up"))
        x += (gate * expit(gate) * up) @ tensors[f"{block}.mlp.down_proj"].T
    return norm("norm", x) @ tensors.get("lm_head", tensors["embed_tokens"]).T


NESTED_ROPE = {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 50}}


@pytest.mark.parametrize(
    ("config", "dtype", "reference"),
    [
        (GPT2, np.float32, gpt2_logits),
        (LLAMA, jnp.bfloat16, llama_logits),
        ({**LLAMA, **NESTED_ROPE, "tie_word_embeddings": False}, np.float32, llama_logits),
    ],
    ids=["gpt2", "llama in bfloat16", "untied llama"],
)
def test_a_loaded_model_gives_the_reference_logits(config, dtype, reference, tmp_path):
    tensors = write_checkpoint(tmp_path, config, dtype)
    expected = [reference(tensors, tokens) for tokens in TOKENS]
    np.testing.assert_allclose(unrounded(logits_of)(load_model(tmp_path)), expected, atol=2e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "bert"}, "must be one of"),
        ({"rope_scaling": {"factor": 8}}, "Only rope_scaling=None"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "Only rope_type='default'"),
        ({"num_hidden_layers": 3}, "no tensor for blocks.2"),
        ({"intermediate_size": 7}, "but the config gives"),
    ],
)
def test_a_checkpoint_that_would_give_wrong_logits_is_refused(change, message, tmp_path):
    write_checkpoint(tmp_path, LLAMA)
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | change))
    with pytest.raises(ValueError, match=message):
        load_model(tmp_path)


def test_a_damaged_file_is_named(tmp_path):
    write_checkpoint(tmp_path, GPT2)
    (tmp_path / "model.safetensors").write_text("version https://git-lfs")
    with pytest.raises(ValueError, match=r"model\.safetensors is not a safetensors file"):
        load_model(tmp_path)


def test_gpt2_refuses_more_tokens_than_it_has_positions(tmp_path):
    write_checkpoint(tmp_path, GPT2)
    with pytest.raises(ValueError, match="at most 64 tokens, got 65"):
        load_model(tmp_path)(np.zeros((1, 65), int))


def test_the_tokenizer_gives_an_array(tmp_path):
    write_checkpoint(tmp_path, GPT2)
    assert load_tokenizer(tmp_path)("Hi!").tolist() == [72, 105, 33]


@pytest.mark.parametrize(("config", "layers"), [(GPT2, 8), (LLAMA, 14)], ids=["gpt2", "llama"])
def test_lora_wraps_each_dense_layer_of_a_copy_and_keeps_the_logits(config, layers, tmp_path):
    write_checkpoint(tmp_path, config)
    model = load_model(tmp_path)
    adapted = with_lora(model, rank=2, rngs=nnx.Rngs(0))
    assert len(jax.tree.leaves(nnx.state(adapted, nnx.LoRAParam))) == 2 * layers
    assert not jax.tree.leaves(nnx.state(model, nnx.LoRAParam))
    np.testing.assert_allclose(logits_of(adapted), logits_of(model), atol=1e-6)
