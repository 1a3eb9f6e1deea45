import json

import jax
import pytest

from experiments import accelerator, exactness

pytestmark = pytest.mark.slow


def test_the_report_names_its_device_and_shows_exact_protection(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(exactness, "_STEPS", 3)
    monkeypatch.setattr(exactness, "_MODEL", exactness.nn.Sequential([exactness.nn.Dense(10)]))
    accelerator.measure(["exactness"], tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["device"] == jax.devices()[0].device_kind
    changes = {name: row["collected"] for name, row in report["exactness"]["measured"].items()}
    assert changes[exactness.EXACT] < 1e-4 < 0.1 < changes["No projection"]
    assert exactness.EXACT in capsys.readouterr().out
