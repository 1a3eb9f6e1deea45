import pytest

from experiments import guard


@pytest.mark.slow
def test_the_table_has_both_forms_of_every_step(monkeypatch):
    monkeypatch.setattr(guard, "SIZES", (((8, 6, 10), 4),))
    monkeypatch.setattr(guard, "_SECONDS_A_ROUND", 0)
    measured = guard.time_guard()
    assert [list(row) for row in measured.values()] == [["unguarded", "guarded"]] * 2
    assert "8-6-10, batch 4, constrained Adam" in guard.guard_table(measured)
