"""BERT-style encoders, with the pooling of sentence-transformers.

From Devlin et al., "BERT" (2019), and Reimers and Gurevych, "Sentence-BERT" (2019).
"""

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxcl.errors import InputError
from jaxcl.pretrained.blocks import Block, embed_groups, layer_norm
from jaxcl.pretrained.checkpoint import Checkpoint, Origin, Settings
from jaxcl.pretrained.tokenizer import read_tokenizer

KINDS = ("bert", "roberta", "xlm-roberta")

_RENAMES = {
    r"^(bert|roberta)\.": "",
    r"^((cls|lm_head|classifier|pooler)\..*|embeddings\.(position|token_type)_ids)$": "",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    r"^embeddings\.LayerNorm": "norm",
    r"^embeddings\.": "",
    r"^encoder\.layer": "blocks",
    r"attention\.self\.": "",
    r"attention\.output\.dense": "out",
    r"attention\.output\.LayerNorm": "norm1",
    r"intermediate\.dense": "fc1",
    r"output\.dense": "fc2",
    r"output\.LayerNorm": "norm2",
}
# Each way to pool, by its name in old files and in new ones.
_POOLINGS = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}


class _Pipeline(NamedTuple):
    """What comes before the transformer and after it."""

    tokenizer: Any
    max_length: int
    is_lowered: bool
    pooling: str
    is_normalized: bool


class TextEncoder(nnx.Module):
    """A BERT-style encoder, whose features are its pooled tokens. It comes from `load`.

    Attributes:
        width: The number of features.
        max_length: The number of tokens to which a longer text is cut.
        origin: Where it came from.
    """

    origin: Origin

    def __init__(self, config: Settings, pipeline: _Pipeline, *, rngs: nnx.Rngs) -> None:
        width = self.width = config["hidden_size"]
        self.max_length, self._pipeline = pipeline.max_length, nnx.static(pipeline)
        self._first_position = _first_position(config)
        self.word_embeddings = nnx.Embed(config["vocab_size"], width, rngs=rngs)
        self.position_embeddings = nnx.Embed(config["max_position_embeddings"], width, rngs=rngs)
        self.token_type_embeddings = nnx.Embed(config["type_vocab_size"], width, rngs=rngs)
        self.norm = layer_norm(config, rngs)
        self.blocks = nnx.List(Block(config, rngs=rngs) for _ in range(config["num_hidden_layers"]))

    def __call__(self, batch: Mapping[str, Any]) -> Array:
        """Maps a batch from `preprocess` to its features (n, width)."""
        x, mask = self.hidden_states(batch), jnp.asarray(batch["attention_mask"], bool)[..., None]
        if self._pipeline.pooling == "mean":
            x = jnp.where(mask, x, 0).sum(axis=1) / jnp.maximum(mask.sum(axis=1), 1)
        elif self._pipeline.pooling == "max":
            x = jnp.where(mask, x, -1e9).max(axis=1)
        else:
            x = x[:, 0]
        return x / jnp.linalg.norm(x, axis=1, keepdims=True) if self._pipeline.is_normalized else x

    def hidden_states(self, batch: Mapping[str, Any]) -> Array:
        """Returns the last layer's output (n, length, width)."""
        ids, mask = jnp.asarray(batch["input_ids"]), jnp.asarray(batch["attention_mask"], bool)
        if (length := ids.shape[1]) > self.max_length:
            raise InputError(f"The model reads at most {self.max_length} tokens, got {length}.")
        positions = jnp.broadcast_to(self._first_position + jnp.arange(length), ids.shape)
        x = self.word_embeddings(ids) + self.token_type_embeddings(jnp.zeros_like(ids))
        x = self.norm(x + self.position_embeddings(positions))
        for block in self.blocks:
            x = block.post_norm(x, mask)
        return x

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
            raise InputError("A text model takes a list of strings.")
        texts = [text.lower() if self._pipeline.is_lowered else str(text) for text in texts]
        return [encoding.ids for encoding in self._pipeline.tokenizer.encode_batch(texts)]

    def _padded_length(self, length: int) -> int:
        """Rounds up to 8, 12, 16, 24, 32 and so on, since each length is compiled."""
        step = max(4, 1 << max(0, (length - 1).bit_length() - 2))
        return min(max(8, length + -length % step), self.max_length)

    def preprocess(self, texts: Sequence[str]) -> dict[str, np.ndarray]:
        """Tokenizes and pads texts, and returns "input_ids" and "attention_mask" (n, length)."""
        tokens = self._encode(texts)
        return _pad(tokens, len(tokens), self._padded_length(max(map(len, tokens))))

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """Returns the features (n, width) of any number of texts, in batches of like lengths."""
        tokens, by_length = self._encode(texts), collections.defaultdict(list)
        for index, ids in enumerate(tokens):
            by_length[self._padded_length(len(ids))].append(index)
        batch_tokens = 512 if jax.default_backend() == "cpu" else 16384
        groups = [
            (indices[start : start + size], size, length)
            for length, indices in by_length.items()
            for size in [max(1, batch_tokens // length)]
            for start in range(0, len(indices), size)
        ]
        outputs = embed_groups(self, lambda g: _pad([tokens[i] for i in g[0]], *g[1:]), groups)
        features = np.empty((len(tokens), self.width), np.float32)
        for (indices, *_), output in zip(groups, outputs, strict=True):
            features[indices] = output[: len(indices)]
        return features


def _pad(tokens: Sequence[Sequence[int]], size: int, length: int) -> dict[str, np.ndarray]:
    ids, mask = np.zeros((size, length), np.int32), np.zeros((size, length), bool)
    for row, own in enumerate(tokens):
        ids[row, : len(own)], mask[row, : len(own)] = own, True
    return {"input_ids": ids, "attention_mask": mask}


def _first_position(config: Settings) -> int:
    """RoBERTa counts positions from one past its padding token."""
    return 0 if config["model_type"] == "bert" else config["pad_token_id"] + 1


def _read_pooling(settings: Settings) -> str:
    prefix = "pooling_mode_"
    modes = [k.removeprefix(prefix) for k, on in settings.items() if k.startswith(prefix) and on]
    settings.setdefault("pooling_mode", "+".join(_POOLINGS.get(mode, mode) for mode in modes))
    return settings.choice("pooling_mode", _POOLINGS.values())


def _read_pipeline(checkpoint: Checkpoint) -> _Pipeline:
    """Reads the files of sentence-transformers. Without them, it too takes the tokens' mean."""
    config, pooling = checkpoint.config, "mean"
    listed = checkpoint.json("modules.json", optional=True)
    modules = [Settings(module, checkpoint.folder / "modules.json") for module in listed]
    names = [module["type"].rpartition(".")[2] for module in modules]
    if modules:
        implemented = (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"])
        Settings({"modules": names}, modules[0].path).choice("modules", implemented)
        modules[0].require(path="")
        pooling = _read_pooling(checkpoint.settings(f"{modules[1]['path']}/config.json"))
    overall = checkpoint.settings("config_sentence_transformers.json", optional=True)
    overall.require(default_prompt_name=None, truncate_dim=None, model_type="SentenceTransformer")
    own = checkpoint.settings("sentence_bert_config.json", optional=True)
    own.require(transformer_task="feature-extraction")
    tokenizer = checkpoint.settings("tokenizer_config.json", optional=True)
    tokenizer.require(truncation_side="right")
    room = config["max_position_embeddings"] - _first_position(config)
    length = int(min(own.get("max_seq_length") or tokenizer.get("model_max_length", room), room))
    read = read_tokenizer(checkpoint, max_length=length)
    if read.get_vocab_size() > config["vocab_size"]:
        raise InputError(f"The tokenizer of {checkpoint.name} has more tokens than its model.")
    return _Pipeline(read, length, own.get("do_lower_case", False), pooling, "Normalize" in names)


def load(checkpoint: Checkpoint) -> TextEncoder:
    """Reads a text encoder."""
    config = checkpoint.config
    config.require(hidden_act="gelu", position_embedding_type="absolute", is_decoder=False)
    pipeline = _read_pipeline(checkpoint)
    model = checkpoint.shapes(functools.partial(TextEncoder, config, pipeline))
    checkpoint.fill(model, _RENAMES)
    model.origin = checkpoint.origin()
    return model
