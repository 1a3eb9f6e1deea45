"""Chooses the model that a checkpoint describes."""

import os

from jaxcl.errors import InputError
from jaxcl.pretrained import text, vision
from jaxcl.pretrained.checkpoint import Checkpoint


def load(
    name_or_folder: str | os.PathLike[str],
    *,
    revision: str | None = None,
    image_size: int | None = None,
    crop: bool = True,
    with_patches: bool = False,
) -> vision.ImageEncoder | text.TextEncoder:
    """Loads a model in float32, with its own preprocessing or tokenizer.

    It reads ViT, DINOv2 with or without registers, BERT, RoBERTa and XLM-RoBERTa, from safetensors
    files. A classification or pretraining head in the checkpoint is left out.

    Args:
        name_or_folder: A folder in Hugging Face's format, or else a model's name on the Hub.
        revision: A branch, tag or commit on the Hub. A commit that is cached needs no network.
        image_size: The side of a vision model's input in pixels, if not its own. It must be a
            multiple of the patch size. The position embeddings are interpolated to fit.
        crop: Whether a vision model crops as its files say. Otherwise it resizes the whole image.
        with_patches: Whether a vision model's features are its class token followed by the mean of
            its patch tokens, and not the class token alone.

    Raises:
        InputError: If the model cannot be had, a file is damaged, or an architecture, a setting or
            a tensor is not implemented. The message names it.
    """
    checkpoint = Checkpoint(name_or_folder, revision)
    kind = checkpoint.config.choice("model_type", (*vision.KINDS, *text.KINDS))
    if kind in vision.KINDS:
        return vision.load(checkpoint, image_size, crop=crop, with_patches=with_patches)
    if image_size is not None:
        raise InputError(f"{name_or_folder} reads text, and so has no image size.")
    return text.load(checkpoint)
