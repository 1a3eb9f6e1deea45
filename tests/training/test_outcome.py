"""An `Outcome` is the named tuple of five that was released, with two more attributes."""

import copy
import pickle

import jax
import pytest

from jaxcl.training import Outcome

FIELDS = {"params": {"w": 1.0}, "state": None, "accuracy": [[9.0]], "steps": 3, "seconds": {}}
OUTCOME = Outcome(**FIELDS, needs_task_id=True, metric="mse")


def test_it_unpacks_into_five_fields():
    params, state, accuracy, steps, seconds = OUTCOME
    assert [params, state, accuracy, steps, seconds] == list(FIELDS.values())
    assert OUTCOME._asdict() == FIELDS
    for plain in (Outcome(*OUTCOME), Outcome._make(OUTCOME)):
        assert (plain, plain.needs_task_id, plain.metric) == (OUTCOME, False, "accuracy")


@pytest.mark.parametrize(
    "rebuild",
    [
        copy.deepcopy,
        lambda outcome: pickle.loads(pickle.dumps(outcome)),
        lambda outcome: jax.tree.map(lambda leaf: leaf, outcome),
        lambda outcome: outcome._replace(steps=0)._replace(steps=3),
        lambda outcome: outcome._replace(metric="other")._replace(metric="mse"),
    ],
)
def test_a_copy_keeps_the_attributes(rebuild):
    copied = rebuild(OUTCOME)
    assert (type(copied), copied) == (Outcome, OUTCOME)
    assert (copied.needs_task_id, copied.metric) == (True, "mse")


def test_its_leaves_are_named_by_its_fields():
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(OUTCOME)]
    assert paths == [".params['w']", ".accuracy[0][0]", ".steps"]
