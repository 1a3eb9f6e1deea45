"""Names the ways in which a model, or an option, can treat a parameter."""

import enum
import re
from typing import Any


class Role(enum.StrEnum):
    """Why a parameter has its policy. Files store a role's name, so its phrase may be reworded."""

    WEIGHT = "is the weight of {!r}"
    TABLE = "is looked up, as an embedding is"
    TIED = "is looked up and multiplied, as a tied embedding is"
    BIAS = "is added to activations, as a bias is"
    JOINED = "is joined to activations, as a class token or a first state is"
    SCALE = "scales activations, as a norm scale does"
    OUTPUT = "is an output"
    UNUSED = "reaches no output"
    UNKNOWN_USE = "is used by {!r} in a way that is not a known layer"
    MIXED_AXES = "is read along different axes"
    MIXED_USES = "is used in different ways by different tasks"
    DIAGONAL = "has a diagonal Fisher matrix"
    BLIND = "shows no curvature"
    # Adapters, and other additions to a model.
    ZERO_FACTOR = "is the zero output factor of a fresh adapter"
    INPUT_FACTOR = "is an adapter's input factor"
    OUTPUT_FACTOR = "is an adapter's output factor, which old inputs do not reach"
    MERGED_FACTOR = "is the output factor of an adapter that is added to a weight"
    LIMITED_FACTOR = "is a factor of an adapter whose product is limited"
    ADAPTED = "has an adapter, which trains in its place"
    DROPPED_FACTOR = "is an adapter's output factor that a later task's model lacked"
    NEW = "is new, and reaches no old output"
    NEW_BIAS = "is a new bias on old activations, and must stay zero"
    # Options, and the state of an optimizer.
    NOT_COLLECTED = "is not in layers="
    NOT_TRAINABLE = "is not in trainable="
    DECLARED_FREE = "is named in free="
    DECLARED_FROZEN = "is named in frozen="
    RESTORED_FROZEN = "is frozen in the restored state"
    NO_TASK = "is used by no finished task"


# What `jaxcl.save` up to format 2, and checkpoints of format 1, hold in place of a role.
_STORED_PHRASES = {
    "is the weight of {}": "WEIGHT",
    "is looked up, as an embedding is": "TABLE",
    "is looked up and multiplied, as a tied embedding is": "TIED",
    "is both looked up and multiplied, as a tied embedding is": "TIED",
    "is added to activations, as a bias is": "BIAS",
    "is joined to activations, as a class token or a first state is": "JOINED",
    "scales activations, as a norm scale does": "SCALE",
    "is an output": "OUTPUT",
    "reaches no output": "UNUSED",
    "is used by {} in a way that is not a known layer": "UNKNOWN_USE",
    "is read along different axes": "MIXED_AXES",
    "is used in different ways by different tasks": "MIXED_USES",
    "has a diagonal Fisher matrix": "DIAGONAL",
    "is the zero output factor of a fresh adapter": "ZERO_FACTOR",
    "is an adapter's input factor": "INPUT_FACTOR",
    "is an adapter's output factor, which old inputs do not reach": "OUTPUT_FACTOR",
    "is the output factor of an adapter that is added to a weight": "MERGED_FACTOR",
    "is an adapter's output factor that a later task's model lacked": "DROPPED_FACTOR",
    "is new, and reaches no old output": "NEW",
    "is a new bias on old activations, and must stay zero": "NEW_BIAS",
    "is not in layers=": "NOT_COLLECTED",
    "is not in trainable=": "NOT_TRAINABLE",
    "is named in frozen=": "DECLARED_FROZEN",
    "is frozen in the restored state": "RESTORED_FROZEN",
}


def fields_of_stored_reason(reason: str) -> dict[str, Any]:
    """Returns the `role` and `primitive` of a `Leaf` that was stored with a phrase instead."""
    primitive = quoted[1] if (quoted := re.search(r" '(\S+)'", reason)) else ""
    phrase = reason.replace(repr(primitive), "{}")
    return {"role": Role[_STORED_PHRASES[phrase]], "primitive": primitive}
