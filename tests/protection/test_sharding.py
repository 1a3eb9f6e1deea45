"""Collectors, rules and transformations on sharded weights."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_four_devices_equal_one_under_explicit_and_auto_axes():
    command = [sys.executable, "-m", "tests.protection.on_mesh", "Explicit,Explicit", "Auto,Auto"]
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    subprocess.run(
        command, env=os.environ | settings, cwd=Path(__file__).parents[2], check=True, timeout=900
    )
