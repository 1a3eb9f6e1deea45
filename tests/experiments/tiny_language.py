"""Writes tiny random checkpoints in Hugging Face's format, and made-up text."""

import gzip
import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

WIDTH, HIDDEN, VOCABULARY = 32, 48, 128
GPT2 = {
    "model_type": "gpt2",
    "vocab_size": VOCABULARY,
    "n_positions": 64,
    "n_embd": WIDTH,
    "n_inner": HIDDEN,
    "n_head": 4,
    "n_layer": 2,
    "layer_norm_epsilon": 1e-2,
}
LLAMA = {
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": HIDDEN,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "rms_norm_eps": 1e-2,
    "rope_theta": 50,
    "tie_word_embeddings": True,
}


def _gpt2_shapes(config):
    modules = {"ln_f": (WIDTH,)}
    for block in (f"h.{index}" for index in range(config["n_layer"])):
        modules |= {
            f"{block}.ln_1": (WIDTH,),
            f"{block}.attn.c_attn": (WIDTH, 3 * WIDTH),
            f"{block}.attn.c_proj": (WIDTH, WIDTH),
            f"{block}.ln_2": (WIDTH,),
            f"{block}.mlp.c_fc": (WIDTH, HIDDEN),
            f"{block}.mlp.c_proj": (HIDDEN, WIDTH),
        }
    shapes = {"wte.weight": (VOCABULARY, WIDTH), "wpe.weight": (config["n_positions"], WIDTH)}
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return {f"transformer.{name}": shape for name, shape in shapes.items()}


def _llama_shapes(config):
    modules = {"model.embed_tokens": (VOCABULARY, WIDTH), "model.norm": (WIDTH,)}
    if not config["tie_word_embeddings"]:
        modules["lm_head"] = (VOCABULARY, WIDTH)
    for block in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        modules |= {
            f"{block}.input_layernorm": (WIDTH,),
            f"{block}.self_attn.q_proj": (WIDTH, WIDTH),
            f"{block}.self_attn.k_proj": (WIDTH // 2, WIDTH),
            f"{block}.self_attn.v_proj": (WIDTH // 2, WIDTH),
            f"{block}.self_attn.o_proj": (WIDTH, WIDTH),
            f"{block}.post_attention_layernorm": (WIDTH,),
            f"{block}.mlp.gate_proj": (HIDDEN, WIDTH),
            f"{block}.mlp.up_proj": (HIDDEN, WIDTH),
            f"{block}.mlp.down_proj": (WIDTH, HIDDEN),
        }
    return {f"{name}.weight": shape for name, shape in modules.items()}


def write_checkpoint(folder, config, dtype=np.float32):
    """Writes a model whose tokens are the ASCII characters, and returns its tensors."""
    folder.mkdir(exist_ok=True)
    shapes = {"gpt2": _gpt2_shapes, "llama": _llama_shapes}[config["model_type"]](config)
    rng = np.random.default_rng(0)
    tensors = {name: rng.normal(0, 0.3, shape).astype(dtype) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    vocabulary = {chr(code): code for code in range(VOCABULARY)}
    tokenizer = {"version": "1.0", "model": {"type": "BPE", "vocab": vocabulary, "merges": []}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return {name: tensor.astype(np.float64) for name, tensor in tensors.items()}


def made_up_text(words, count, seed=0):
    return " ".join(np.random.default_rng(seed).choice(words.split(), count))


def write_data(folder):
    """Writes files with the names and formats of WikiText-2's and CLINC150's."""
    folder.mkdir(exist_ok=True)
    files = {
        "wikitext2.valid.txt.gz": made_up_text("aa ab ba", 600),
        "wikitext2.test.txt.gz": made_up_text("aa ab ba", 100, seed=1),
    }
    for part in ("train", "val", "test"):
        requests = ({"text": f"{part} {index}", "label": f"L{index % 3}"} for index in range(30))
        files[f"clinc150.{part}.jsonl.gz"] = "\n".join(map(json.dumps, requests))
    for name, text in files.items():
        (folder / name).write_bytes(gzip.compress(text.encode()))


def write_the_files_of_the_manual():
    Path("old.txt").write_text(made_up_text("aa ab ba", 5000))
    Path("new.txt").write_text(made_up_text("X=1 Y=2 Z=3", 5000))
