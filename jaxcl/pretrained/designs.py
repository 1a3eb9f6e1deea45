"""Reads the settings of GPT-2, Llama, Qwen2 and Qwen3, and names their tensors."""

import dataclasses
import re

import numpy as np

from jaxcl.errors import InputError
from jaxcl.pretrained.checkpoint import Settings, pytorch_views

KINDS = ("gpt2", "llama", "qwen2", "qwen3")

_LLAMA3 = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Design:
    """A decoder's architecture.

    Attributes:
        kind: One of `KINDS`.
        vocabulary: The number of logits.
        context: The most tokens that it reads.
        depth: The number of blocks.
        width: That of the residual stream.
        hidden: That of the MLP.
        heads: The number of query heads.
        groups: The number of key and value heads.
        head_width: The width of each head.
        epsilon: The norms' ε.
        is_tied: Whether the embedding also gives the logits.
        biased: The dense layers that have a bias.
        frequencies: The rotary angles for each position, or none if the positions are learnt.
    """

    kind: str
    vocabulary: int
    context: int
    depth: int
    width: int
    hidden: int
    heads: int
    groups: int
    head_width: int
    epsilon: float
    is_tied: bool
    biased: tuple[str, ...] = ()
    frequencies: tuple[float, ...] = ()

    @property
    def renames(self) -> dict[str, str]:
        """Turns the names of older checkpoints, and of a tied head, into those of `views`."""
        table = "transformer.wte" if self.kind == "gpt2" else "model.embed_tokens"
        return {
            r".*\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)$": "",
            r"^(?=(h|wte|wpe|ln_f)\.)": "transformer.",
            r"^lm_head": table if self.is_tied else "lm_head",
        }

    def views(self, path: str, array: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the tensors of one parameter, by their names in a checkpoint."""
        outer, blocks = ("transformer", "h") if self.kind == "gpt2" else ("model", "layers")
        if not path.startswith("blocks."):
            return pytorch_views(path if path.startswith("lm_head") else f"{outer}.{path}", array)
        if self.kind == "gpt2":  # Unlike PyTorch's own layers, it has (inputs, outputs).
            path = path.replace("kernel", "weight")
        paths = (re.sub("^blocks", f"{outer}.{blocks}.{i}", path) for i in range(self.depth))
        return {k: v for views in map(pytorch_views, paths, array) for k, v in views.items()}


def _frequencies(config: Settings, head_width: int) -> np.ndarray:
    """Returns the rotary angles. Llama 3 slows the slow ones, for a longer context."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope = Settings({"rope_type": rope.get("type", "default"), **config, **rope}, config.path)
    rope.require(partial_rotary_factor=1.0)
    frequencies = rope.get("rope_theta", 10_000) ** -(np.arange(0, head_width, 2) / head_width)
    if rope.choice("rope_type", ("default", "llama3")) == "default":
        return frequencies
    factor, low, high, context = (rope[name] for name in _LLAMA3)
    kept = np.clip((context * frequencies / (2 * np.pi) - low) / (high - low), 0, 1)
    return frequencies * (kept + (1 - kept) / factor)


def _read_gpt2(config: Settings) -> Design:
    config.require(activation_function="gelu_new", tie_word_embeddings=True)
    config.require(scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
    return Design(
        kind="gpt2",
        vocabulary=config["vocab_size"],
        context=config["n_positions"],
        depth=config["n_layer"],
        width=config["n_embd"],
        hidden=config.get("n_inner") or 4 * config["n_embd"],
        heads=config["n_head"],
        groups=config["n_head"],
        head_width=config["n_embd"] // config["n_head"],
        epsilon=config["layer_norm_epsilon"],
        is_tied=True,
        biased=("attention", "output", "mlp"),
    )


def read_design(config: Settings) -> Design:
    """Reads a config.json, and refuses any setting that would change what the model computes."""
    named = config.get("architectures") or []
    if others := [name for name in named if not name.endswith(("ForCausalLM", "LMHeadModel"))]:
        raise InputError(f"{config.path} has architectures={others}, and so predicts no tokens.")
    if (kind := config.choice("model_type", KINDS)) == "gpt2":
        return _read_gpt2(config)
    config.require(hidden_act="silu", use_sliding_window=False, rope_interleaved=False)
    width, heads = config["hidden_size"], config["num_attention_heads"]
    head_width = config.get("head_dim") or (128 if kind == "qwen3" else width // heads)
    biased = ("attention", "output") * bool(config.get("attention_bias"))
    return Design(
        kind=kind,
        vocabulary=config["vocab_size"],
        context=config.get("max_position_embeddings", 2048),
        depth=config["num_hidden_layers"],
        width=width,
        hidden=config["intermediate_size"],
        heads=heads,
        groups=config.get("num_key_value_heads") or heads,
        head_width=head_width,
        epsilon=config["rms_norm_eps"],
        is_tied=config.get("tie_word_embeddings", False),
        biased=("attention",) if kind == "qwen2" else biased + ("mlp",) * config.get("mlp_bias", 0),
        frequencies=tuple(_frequencies(config, head_width)),
    )
