"""A causal language model: its logits, its samples, its adapters and its files."""

import functools
import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from huggingface_hub import split_state_dict_into_shards_factory
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from safetensors.numpy import save_file

from jaxcl._utils.checks import check_count
from jaxcl._utils.files import new_folder
from jaxcl.errors import InputError
from jaxcl.pretrained import decoder, sampling
from jaxcl.pretrained.chat import Tokenizer
from jaxcl.pretrained.checkpoint import Checkpoint, Origin
from jaxcl.pretrained.designs import Design, read_design

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
_COPIED = (*_TOKENIZER_FILES, "chat_template.jinja", "generation_config.json")


class LanguageModel(nnx.Module):
    """GPT-2 or a model of the Llama family, without dropout. It comes from `load`.

    Its parameters have the checkpoint's names. Those of all blocks are stacked under `blocks` and
    run by `scan`, so a deep model compiles as quickly as a shallow one.

    Attributes:
        tokenizer: Its `Tokenizer`.
        design: Its sizes, such as `context`, `depth`, `width` and `vocabulary`.
        dtype: The type in which it computes, which you may set. The weights stay in float32.
        remat: Whether gradients compute each block again, to save memory. You may set it.
        origin: Where it came from.
        folder: Where its files are.
    """

    tokenizer: Tokenizer
    origin: Origin
    folder: Path
    _files: tuple[tuple[str, str], ...]

    def __init__(self, design: Design, *, rngs: nnx.Rngs) -> None:
        self.design, self.remat, width = design, False, design.width
        self.dtype: DTypeLike = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
        block = decoder.Gpt2Block if design.kind == "gpt2" else decoder.LlamaBlock
        self.blocks = nnx.vmap(lambda _: block(design, rngs=nnx.Rngs(0)))(jnp.arange(design.depth))
        table = functools.partial(nnx.Embed, embedding_init=nnx.initializers.zeros, rngs=rngs)
        if design.kind == "gpt2":
            self.wte, self.wpe = table(design.vocabulary, width), table(design.context, width)
            self.ln_f = decoder.norm(design, width, rngs)
        else:
            self.embed_tokens = table(design.vocabulary, width)
            self.norm = decoder.norm(design, width, rngs)
        if not design.is_tied:
            self.lm_head = decoder.dense(design, width, design.vocabulary, "head", rngs)

    def __call__(self, tokens: ArrayLike, positions: ArrayLike | None = None) -> Array:
        """Maps tokens (n, length) to the next tokens' float32 logits (n, length, vocabulary).

        Several texts may share a row, if `positions` (n, length) counts from 0 in each of them.
        """
        tokens = jnp.asarray(tokens)
        if (length := tokens.shape[-1]) > self.design.context:
            raise InputError(f"The model reads at most {self.design.context} tokens, got {length}.")
        columns = jnp.arange(length)
        places = jnp.broadcast_to(columns if positions is None else positions, tokens.shape)
        distances = columns[:, None] - columns
        is_visible = (distances >= 0) & (distances <= places[..., None])

        def attend(query: Array, key: Array, value: Array) -> Array:
            return decoder.attention(query, key.swapaxes(1, 2), value.swapaxes(1, 2), is_visible)

        def apply(x: Array, params: nnx.State) -> tuple[Array, None]:
            return self.block(params)(x, places, attend), None

        step = jax.checkpoint(apply, prevent_cse=False) if self.remat else apply
        return self.logits(
            jax.lax.scan(step, self.embed(tokens, places), nnx.state(self.blocks))[0]
        )

    def embed(self, tokens: Array, positions: Array) -> Array:
        """Returns the first block's input (n, length, width)."""
        if self.design.kind == "gpt2":
            return (self.wte(tokens) + self.wpe(positions)).astype(self.dtype)
        return self.embed_tokens(tokens).astype(self.dtype)

    def block(self, params: nnx.State) -> Callable[[Array, Array, decoder.Attend], Array]:
        """Returns the block whose parameters are one slice of those in `blocks`."""
        return nnx.merge(
            nnx.graphdef(self.blocks), jax.tree.map(lambda x: x.astype(self.dtype), params)
        )

    def logits(self, x: Array) -> Array:
        """Maps the last block's output (..., width) to logits (..., vocabulary)."""
        norm, table = (
            (self.ln_f, self.wte) if self.design.kind == "gpt2" else (self.norm, self.embed_tokens)
        )
        kernel = table.embedding[...].T if self.design.is_tied else self.lm_head.kernel[...]
        x, kernel = norm(x).astype(self.dtype), kernel.astype(self.dtype)
        return jnp.matmul(x, kernel, preferred_element_type=jnp.float32)

    def generate(
        self, prompts: Sequence[Sequence[int]], *, length: int, key: Array | None = None
    ) -> list[list[int]]:
        """Continues each prompt's tokens with a key-value cache, and returns the next `length`.

        With a random `key` it samples at temperature 1, and otherwise takes the likeliest token. It
        goes on past the tokens in `tokenizer.stops`.
        """
        return sampling.generate(self, prompts, length, key)

    def _dense_layers(self) -> Iterator[tuple[nnx.Dict, str, Any]]:
        for _, part in nnx.iter_children(self.blocks):
            for name, layer in list(part.items()) if isinstance(part, nnx.Dict) else ():
                if isinstance(layer, nnx.Linear | nnx.LoRA):
                    yield part, name, layer

    def with_lora(self, key: Array, *, rank: int) -> Self:
        """Returns a copy in which `nnx.LoRA` (Hu et al., 2021) wraps the blocks' dense layers."""
        check_count("The rank of LoRA", rank)
        model = self.merged()
        for index, (part, name, layer) in enumerate(model._dense_layers()):
            (depth, inputs, outputs), own = layer.kernel.shape, jax.random.fold_in(key, index)
            part[name] = adapter = nnx.LoRA(
                inputs, rank, outputs, base_module=layer, rngs=nnx.Rngs(0)
            )
            initializer = jax.nn.initializers.he_uniform(batch_axis=0)
            adapter.lora_a = nnx.LoRAParam(initializer(own, (depth, inputs, rank), jnp.float32))
            adapter.lora_b = nnx.LoRAParam(jnp.zeros((depth, rank, outputs), jnp.float32))
        return model

    def merged(self) -> Self:
        """Returns a copy in which any adapters are added to their layers' weights."""
        for part, name, layer in (model := nnx.clone(self))._dense_layers():
            if isinstance(layer, nnx.LoRA):
                part[name] = layer.base_module
                change = jnp.matmul(layer.lora_a[...], layer.lora_b[...], precision="highest")
                part[name].kernel.set_value(part[name].kernel[...] + change)
        return model

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes a new folder that transformers loads, in float32 and with any adapters merged."""
        tensors: dict[str, np.ndarray] = {}
        for path, param in nnx.to_flat_state(nnx.state(self.merged())):
            tensors |= self.design.views(".".join(map(str, path)), np.asarray(param[...]))
        split = split_state_dict_into_shards_factory(
            tensors,
            get_storage_size=lambda x: x.nbytes,
            filename_pattern="model{suffix}.safetensors",
        )
        files = dict(self._files)
        if split.is_sharded:
            index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
            files["model.safetensors.index.json"] = json.dumps(index, indent=2)
        with new_folder(Path(folder)) as target:
            for file, text in files.items():
                (target / file).write_bytes(text.encode())
            for file, names in split.filename_to_tensors.items():
                shard = {name: np.ascontiguousarray(tensors[name]) for name in names}
                save_file(shard, target / file, metadata={"format": "pt"})
                shutil.copymode(target / "config.json", target / file)  # It is written private.


def load(checkpoint: Checkpoint, *, weights: bool) -> LanguageModel:
    """Reads a language model, or only its shapes and its tokenizer."""
    design, tokenizer = read_design(checkpoint.config), Tokenizer(checkpoint)
    if tokenizer.size > design.vocabulary:
        raise InputError(f"The tokenizer of {checkpoint.name} has more tokens than its model.")
    model = checkpoint.shapes(functools.partial(LanguageModel, design))
    if weights:
        checkpoint.fill(model, design.renames, design.views)
    config = {**checkpoint.config, "dtype": "float32", "torch_dtype": "float32"}
    files = {name: text for name in _COPIED if (text := checkpoint.text(name, optional=True))}
    model._files = (("config.json", json.dumps(config, indent=2)), *files.items())
    model.tokenizer, model.origin, model.folder = tokenizer, checkpoint.origin(), checkpoint.folder
    return model
