"""Errors and warnings can be caught by their class."""

import ast
import warnings
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import jaxcl
from jaxcl import errors

PARAMS, INPUTS = {"w": np.ones((4, 2), np.float32)}, np.eye(4, dtype=np.float32)


@pytest.fixture(scope="module")
def moments():
    return jaxcl.collect_moments(lambda params, x: x @ params["w"], PARAMS, [INPUTS])


def test_full_and_frozen_layers_can_be_silenced_by_their_class(moments):
    for options in ({}, {"max_rank": 2, "warn_if_full": False, "energy": 0.7}):
        with warnings.catch_warnings(record=True, action="always") as caught:
            jaxcl.principal_subspaces(moments, previous=None, **options)
        assert [warning.category for warning in caught] == [errors.NoRoomWarning]


def test_a_warning_names_the_users_line(moments):
    with pytest.warns(errors.NoRoomWarning) as caught:
        jaxcl.principal_subspaces(moments, energy=1.0, previous=None)
    assert [warning.filename for warning in caught] == [__file__]


def test_jaxcl_raises_no_bare_value_error_which_the_command_would_call_a_bug():
    for path in Path(jaxcl.__file__).parent.rglob("*.py"):
        calls = (n for n in ast.walk(ast.parse(path.read_bytes())) if isinstance(n, ast.Call))
        banned = {"ValueError"} if path.name == "errors.py" else {"ValueError", "warnings.warn"}
        assert not banned & {ast.unparse(call.func) for call in calls}, path


def test_a_warning_from_under_jit_names_the_users_line_too():
    params = {"w": np.ones((32, 32), np.float32)}
    with pytest.warns(errors.NoRoomWarning) as caught:
        jaxcl.collect_moments(lambda p, x: x @ jnp.sin(p["w"]), params, [params["w"]])
    assert {warning.filename for warning in caught} == {__file__}
