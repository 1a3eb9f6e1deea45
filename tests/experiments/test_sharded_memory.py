from pathlib import Path

import pytest

from experiments import sharded_memory

pytestmark = pytest.mark.slow


def test_the_manual_gives_the_calculated_memory_of_an_8b_model():
    table = sharded_memory.table()
    assert table in (Path(__file__).parents[2] / "docs" / "models.md").read_text("utf-8")
    # Each block has three inputs of width 4,096 and one of 14,336, and the head has one more.
    sketches = 4 * 256 * (32 * (3 * 4096 + 14_336) + 4096) / 1e9
    assert f"| {sketches / 8:.2f} " in table
    assert f"| {sketches:.2f} " in table
