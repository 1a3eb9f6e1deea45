"""Chooses the model that a checkpoint describes."""

import os
from typing import Any

from jaxcl.errors import InputError
from jaxcl.pretrained import designs, language, text, vision
from jaxcl.pretrained.checkpoint import Checkpoint


def load(
    name_or_folder: str | os.PathLike[str],
    *,
    revision: str | None = None,
    image_size: int | None = None,
    crop: bool = True,
    with_patches: bool = False,
    weights: bool = True,
) -> Any:
    """Loads a model in float32, with its own preprocessing or tokenizer.

    ViT and DINOv2 give an `ImageEncoder`. BERT, RoBERTa and XLM-RoBERTa give a `TextEncoder`, which
    leaves out any head in the checkpoint. GPT-2, Llama, Qwen2 and Qwen3 give a `LanguageModel`.

    Args:
        name_or_folder: A folder in Hugging Face's format, or else a model's name on the Hub.
        revision: A branch, tag or commit on the Hub. A commit that is cached needs no network.
        image_size: The side of a vision model's input in pixels, if not its own. It must be a
            multiple of the patch size. The position embeddings are interpolated to fit.
        crop: Whether a vision model crops as its files say. Otherwise it resizes the whole image.
        with_patches: Whether a vision model's features are its class token followed by the mean of
            its patch tokens, and not the class token alone.
        weights: Whether to read a language model's weights. Otherwise it has only their shapes.

    Raises:
        InputError: If the model cannot be had, a file is damaged, or an architecture, a setting or
            a tensor is not implemented. The message names it.
    """
    checkpoint = Checkpoint(name_or_folder, revision)
    kind = checkpoint.config.choice("model_type", (*vision.KINDS, *text.KINDS, *designs.KINDS))
    if not weights and kind not in designs.KINDS:
        raise InputError(f"{name_or_folder} is a {kind} encoder, and not a language model.")
    if kind in vision.KINDS:
        return vision.load(checkpoint, image_size, crop=crop, with_patches=with_patches)
    if image_size is not None:
        raise InputError(f"{name_or_folder} reads text, and so has no image size.")
    if kind in text.KINDS:
        return text.load(checkpoint)
    return language.load(checkpoint, weights=weights)
