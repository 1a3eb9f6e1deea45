"""Pretrained models from the Hugging Face Hub, as plain Flax NNX modules."""

from jaxcl.pretrained.chat import Tokenizer
from jaxcl.pretrained.checkpoint import Origin
from jaxcl.pretrained.language import LanguageModel
from jaxcl.pretrained.loading import load
from jaxcl.pretrained.text import TextEncoder
from jaxcl.pretrained.vision import ImageEncoder

__all__ = ["ImageEncoder", "LanguageModel", "Origin", "TextEncoder", "Tokenizer", "load"]
