import json

import jax
import pytest

from experiments import accelerator, exactness


@pytest.mark.slow
def test_the_report_names_its_device_and_shows_exact_protection(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(exactness, "_STEPS", 3)
    monkeypatch.setattr(exactness, "_MODEL", exactness.nn.Sequential([exactness.nn.Dense(10)]))
    accelerator.measure(["exactness"], tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["device"] == jax.devices()[0].device_kind
    changes = {name: row["collected"] for name, row in report["exactness"]["measured"].items()}
    assert changes[exactness.EXACT] < 1e-4 < 0.1 < changes["No projection"]
    assert exactness.EXACT in capsys.readouterr().out


@pytest.mark.parametrize(("exact", "fails"), [(8e-6, False), (2e-4, True), (float("nan"), True)])
def test_the_rounded_drift_is_reported_but_only_the_exact_one_is_checked(exact, fails, capsys):
    error = accelerator.check_exactness(
        {"collected": exact, "collected_at_default_precision": 1e-3}
    )
    assert bool(error) == fails
    assert "1.0e-03 as the model predicts" in capsys.readouterr().out
