import pytest


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch, hub):
    monkeypatch.chdir(tmp_path)
