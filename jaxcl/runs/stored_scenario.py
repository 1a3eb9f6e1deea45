"""Stores a run's scenario with its checkpoints, and restores it without importing anything."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxcl._data.forms import Form
from jaxcl._networks.architectures import NETWORKS
from jaxcl._networks.custom import Body, CustomNetwork, NetworkFactory, make_body
from jaxcl._scenarios.permuted import Permuted
from jaxcl._scenarios.scenario import Normalization, Scenario, TaskSpec
from jaxcl._scenarios.shared_head import SharedClassifier, SharedHead
from jaxcl._scenarios.split import Classifier, Split
from jaxcl.training.checkpoints.encoding import decode, encode

SCENARIO_RECORDS = (
    *(Permuted, Split, Classifier, SharedHead, SharedClassifier),
    *(Normalization, TaskSpec, Form, CustomNetwork, *NETWORKS),
)


def _with_body(scenario: Any, body: Body | None) -> Scenario:
    if isinstance(scenario, Permuted):
        return dataclasses.replace(scenario, network=scenario.network.clone(body=body))
    model = dataclasses.replace(scenario.model, network=scenario.model.network.clone(body=body))
    return dataclasses.replace(scenario, model=model)


def notes_of(identity: Mapping[str, Any], scenario: Scenario, *, tasks: int) -> dict[str, Any]:
    """Returns what a checkpoint must store so that its model can be used without the data."""
    stored = _with_body(scenario, None) if "network" in identity else scenario
    return {"identity": identity, "scenario": encode(stored, SCENARIO_RECORDS)[0], "tasks": tasks}


def restore_scenario(notes: Mapping[str, Any], factory: NetworkFactory) -> Scenario:
    """Returns the scenario in a checkpoint's notes, with the user's network if it had one."""
    scenario = decode(notes["scenario"], {}, SCENARIO_RECORDS)
    return _with_body(scenario, make_body(factory, scenario.shape)) if factory else scenario
