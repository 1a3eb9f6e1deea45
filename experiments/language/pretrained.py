"""Loads a model and its tokenizer from a folder in Hugging Face's format, and adds LoRA."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from safetensors import SafetensorError
from safetensors.flax import load_file
from tokenizers import Tokenizer

from experiments.language.gpt2 import Gpt2
from experiments.language.llama import Llama

Model = Gpt2 | Llama
Encode = Callable[[str], np.ndarray]

_MODELS: Mapping[str, type[Model]] = {"gpt2": Gpt2, "llama": Llama}


def load_model(folder: str | Path) -> Model:
    """Reads a GPT-2 or Llama-style model in float32, from config.json and safetensors files.

    Raises:
        ValueError: If the checkpoint is of another kind of model, or does not match its config.
    """
    folder = Path(folder)
    graph, params = nnx.split(model := _abstract_model(folder / "config.json"))
    tensors = _read_tensors(folder)
    for path, param in nnx.to_flat_state(params):
        # The modules have the checkpoint's names, in which every array but a bias is a "weight".
        name = ".".join([*map(str, path[:-1]), "bias" if path[-1] == "bias" else "weight"])
        if name not in tensors:
            raise ValueError(f"The safetensors files in {folder} have no tensor for {name}.")
        tensor = tensors.pop(name)
        if path[-1] == "kernel" and isinstance(model, Llama):
            tensor = tensor.T  # PyTorch has (outputs, inputs), except in GPT-2.
        if tensor.shape != param.shape:
            raise ValueError(
                f"{name} has shape {tensor.shape}, but the config gives {param.shape}."
            )
        param.set_value(tensor.astype(jnp.float32))
    return nnx.merge(graph, params)


def _abstract_model(path: Path) -> Model:
    """Returns the model that a config.json describes, with shapes in place of its arrays."""
    config = json.loads(path.read_text(encoding="utf-8"))
    config |= config.get("rope_parameters") or {}  # transformers 5 nests these settings.
    if (kind := config.get("model_type")) not in _MODELS:
        raise ValueError(f"The model_type in {path} must be one of {list(_MODELS)}, got {kind!r}.")
    for name, value in _MODELS[kind].FIXED.items():
        if config.get(name, value) != value:
            raise ValueError(f"Only {name}={value!r} is implemented; {path} has {config[name]!r}.")
    return nnx.eval_shape(lambda: _MODELS[kind](config, rngs=nnx.Rngs(0)))


def _read_tensors(folder: Path) -> dict[str, Array]:
    """Returns all tensors, without the outer module's name and with the layers under "blocks"."""
    tensors = {}
    for file in sorted(folder.glob("*.safetensors")):
        try:
            tensors.update(load_file(file))
        except SafetensorError as error:
            raise ValueError(f"{file} is not a safetensors file: {error}") from error
    return {
        re.sub(r"^(h|layers)\.", "blocks.", re.sub(r"^(transformer|model)\.", "", name)): tensor
        for name, tensor in tensors.items()
    }


def load_tokenizer(folder: str | Path) -> Encode:
    """Reads tokenizer.json, and returns a function from a text to its tokens (n,)."""
    definition = Path(folder, "tokenizer.json").read_text(encoding="utf-8")
    tokenizer = Tokenizer.from_str(definition)
    if hasattr(tokenizer, "compile"):  # tokenizers 1 needs this; transformers installs version 0.
        tokenizer = tokenizer.compile()
    return lambda text: np.array(tokenizer.encode(text).ids, np.int32)


def with_lora(model: Model, *, rank: int, rngs: nnx.Rngs) -> Model:
    """Returns a copy of the model in which `nnx.LoRA` wraps every dense layer of the blocks.

    From Hu et al., "LoRA: Low-Rank Adaptation of Large Language Models" (2021).
    """
    model = nnx.clone(model)
    for _, module in list(nnx.iter_modules(model.blocks)):
        for name, layer in list(nnx.iter_children(module)):
            if isinstance(layer, nnx.Linear):
                inputs, outputs = layer.kernel.shape
                adapted = nnx.LoRA(inputs, rank, outputs, base_module=layer, rngs=rngs)
                setattr(module, str(name), adapted)
    return model
