"""Compares the Flax model with Hugging Face's PyTorch model. Needs torch and transformers."""

from pathlib import Path

import jax
import numpy as np

from experiments.dinov2.model import Dinov2, load_backbone, preprocess


def error_against_pytorch(
    weights: Path, images: np.ndarray, resolution: int
) -> tuple[float, float]:
    """Measures how the two models' output tokens differ when they are given the same pixels.

    Args:
        weights: The model.safetensors of facebook/dinov2-small, with its config.json beside it.
        images: (n, height, width, 3), uint8.
        resolution: The side to which they are resized.

    Returns:
        The relative error in the Frobenius norm, and the largest absolute error.
    """
    import torch
    import transformers

    model, pixels = Dinov2(), preprocess(images, resolution)
    params = load_backbone(weights, model, resolution)
    with jax.default_matmul_precision("highest"):
        tokens = np.asarray(jax.jit(model.apply)({"params": params}, pixels))

    reference = transformers.Dinov2Model.from_pretrained(weights.parent, local_files_only=True)
    with torch.no_grad():
        channels_first = torch.tensor(np.asarray(pixels).transpose(0, 3, 1, 2))
        expected = reference(channels_first).last_hidden_state.numpy()
    error = tokens - expected
    return float(np.linalg.norm(error) / np.linalg.norm(expected)), float(np.abs(error).max())
