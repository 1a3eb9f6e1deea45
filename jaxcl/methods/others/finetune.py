"""Plain fine-tuning."""

from jaxcl.methods.base import Method


def finetune() -> Method:
    """Trains on each task in turn with no protection: the lower baseline."""
    return Method()
