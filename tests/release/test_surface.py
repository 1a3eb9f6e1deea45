"""A program that was written against a release keeps working."""

import json
from pathlib import Path

import pytest

from tests.release.surface import surface

ROOT = Path(__file__).parents[2]
RELEASES = sorted((ROOT / "tests" / "stored").glob("surface_*.json"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.stem)
def surfaces(request, monkeypatch):
    monkeypatch.chdir(ROOT)
    return json.loads(request.param.read_text(encoding="utf-8")), surface()


def test_there_is_a_release_to_compare_with():
    assert RELEASES


def test_every_name_stays_and_takes_its_old_arguments(surfaces):
    released, now = (part["names"] for part in surfaces)
    assert released.keys() - now.keys() == set()
    for name, old in released.items():
        if old is None:
            continue
        assert set(old) <= set(now[name]), name
        positional = [[p for p in part if p.startswith("positional")] for part in (old, now[name])]
        assert positional[1][: len(positional[0])] == positional[0], name
        required = [p for p in set(now[name]) - set(old) if "=" not in p and p[:3] != "var"]
        assert not required, name


def test_every_flag_stays_with_its_default(surfaces):
    released, now = surfaces
    assert set(released["flags"]) <= set(now["flags"])
    for part in ("settings", "experiment_flags"):
        for owner, names in released[part].items():
            assert set(names) <= set(now[part][owner]), owner


def test_the_same_command_finds_the_folder_that_it_began(surfaces):
    released, now = surfaces
    assert released["folders"].items() <= now["folders"].items()
