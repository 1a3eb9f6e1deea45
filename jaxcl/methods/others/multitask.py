"""Joint training."""

from jaxcl.methods.base import Method


def multitask() -> Method:
    """Trains one network on the shuffled examples of all tasks at once: not continual learning."""
    return Method(is_joint=True)
