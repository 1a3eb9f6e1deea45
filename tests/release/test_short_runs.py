"""Every method learns what was recorded. If you change that on purpose, record it again."""

import json
from pathlib import Path

import pytest

from tests.release.short_runs import NETWORKS, short_run

RECORDED = json.loads(Path(__file__).with_name("short_runs.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", RECORDED["mlp"])
@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.usefixtures("cpu_precision")
def test_a_short_run_gives_the_recorded_numbers(name, network):
    recorded, now = dict(RECORDED[network][name]), short_run(name, network)
    assert now.pop("distances") == pytest.approx(recorded.pop("distances"), rel=1e-3)
    assert now == recorded
