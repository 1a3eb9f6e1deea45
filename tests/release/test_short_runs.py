"""Every method learns what it learnt at commit 3b753e7."""

import json
from pathlib import Path

import pytest

from tests.release.short_runs import NETWORKS, short_run

RECORDED = json.loads(
    (Path(__file__).parents[1] / "stored" / "short_runs_3b753e7.json").read_text(encoding="utf-8")
)


@pytest.mark.parametrize("name", RECORDED["mlp"])
@pytest.mark.parametrize("network", NETWORKS)
def test_a_short_run_gives_the_recorded_numbers(name, network):
    recorded, now = dict(RECORDED[network][name]), short_run(name, network)
    assert now.pop("distances") == pytest.approx(recorded.pop("distances"), rel=1e-3)
    assert now == recorded
