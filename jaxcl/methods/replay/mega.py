"""Mixed Stochastic Gradient."""

from jaxcl._utils.checks import check_choice
from jaxcl.methods.base import Method
from jaxcl.methods.replay.rehearsal import one_reference, surgery_method
from jaxcl.transforms.references import add_reference, turn_to_reference

_RULES = {"add": add_reference, "turn": turn_to_reference}


def mega(*, capacity: int = 1000, batch_size: int = 256, rule: str = "turn") -> Method:
    """Mixes each gradient with that of stored examples, by the ratio of their losses.

    From Guo et al., "Improved Schemes for Episodic Memory-based Lifelong Learning" (NeurIPS 2020).

    Args:
        capacity: As in `agem`.
        batch_size: As in `agem`.
        rule: "add" for MEGA-I, or "turn" for MEGA-II.
    """
    check_choice("rule", rule, _RULES)
    return surgery_method(_RULES[rule](), one_reference(batch_size), capacity=capacity)
