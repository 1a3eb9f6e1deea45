"""Averaged Gradient Episodic Memory."""

from jaxcl.methods.base import Method
from jaxcl.methods.replay.rehearsal import one_reference, surgery_method
from jaxcl.transforms.references import project_to_half_space


def agem(*, capacity: int = 1000, batch_size: int = 256) -> Method:
    """Removes the part of each gradient that would raise the loss of a batch of stored examples.

    From Chaudhry et al., "Efficient Lifelong Learning with A-GEM" (ICLR 2019).

    Args:
        capacity: The number of stored examples, of which each task has an equal share.
        batch_size: How many of them each step draws.
    """
    return surgery_method(project_to_half_space(), one_reference(batch_size), capacity=capacity)
