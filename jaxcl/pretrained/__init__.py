"""Pretrained models from the Hugging Face Hub, as plain Flax NNX modules."""

from jaxcl.pretrained.checkpoint import Origin
from jaxcl.pretrained.loading import load
from jaxcl.pretrained.text import TextEncoder
from jaxcl.pretrained.vision import ImageEncoder

__all__ = ["ImageEncoder", "Origin", "TextEncoder", "load"]
