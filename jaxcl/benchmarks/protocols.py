"""The benchmarks, and each method's settings on them."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import flax.linen as nn

from jaxcl.benchmarks.mnist import Dataset, load_demo_digits, load_mnist
from jaxcl.benchmarks.networks import MLP
from jaxcl.training.loop import Schedule

PRESETS = ("tuned", "paper")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Benchmark:
    """A protocol.

    Attributes:
        summary: One line for `jaxcl list`.
        load: Reads the data from a folder.
        network: The model.
        tasks: The number of tasks.
        schedule: How each is trained.
        presets: {preset: {method: settings}}, where they differ from the method's defaults.
        published: {method: (ACC, BWT)}, from Table 1 of the LMSP paper.
    """

    summary: str
    load: Callable[[Path], Dataset]
    network: nn.Module
    tasks: int
    schedule: Schedule
    presets: Mapping[str, Mapping[str, Mapping[str, Any]]]
    published: Mapping[str, tuple[float, float]] = dataclasses.field(default_factory=dict)


_ENERGY = {"energy": (0.95, 0.99, 0.99)}

_MNIST_PRESETS: Mapping[str, Mapping[str, Mapping[str, Any]]] = {
    "paper": {
        "gpm": _ENERGY,
        "trgp": {**_ENERGY, "projection_threshold": 0.2},
        "cuber": _ENERGY,
        # The paper gives the rank, the anchors, the kernel and a diagonal Q. It gives nothing
        # else: k, λ₂ and θ are CUBER's, and the bandwidth, the cut and λ₁ are from validation data.
        "lmsp": {
            "scaling": "diagonal",
            "scaling_rate": 1.0,
            "top_k": 2,
            "bandwidth": 1.0,
            "cut": 0.5,
            "projection_threshold": 0.05,
            "correlation_threshold": 0.0,
            "penalty_weight": 2.0,
        },
    },
    "tuned": {
        "gpm": _ENERGY,
        "trgp": {**_ENERGY, "projection_threshold": 0.2},
        "cuber": {**_ENERGY, "projection_threshold": 0.2, "correlation_threshold": 0.1},
        "lmsp": {
            "scaling_rank": (128, 100, 100),
            "scaling_rate": (4.0, 0.1, 0.03),
            "samples": 1000,
        },
    },
}

BENCHMARKS: Mapping[str, Benchmark] = {
    "demo": Benchmark(
        summary="Five permuted tasks on 5,000 MNIST digits that come with the package.",
        load=lambda data_dir: load_demo_digits(),
        network=MLP(),
        tasks=5,
        schedule=Schedule(epochs=10, batch_size=10, learning_rate=0.01),
        presets=_MNIST_PRESETS,
    ),
    "pmnist": Benchmark(
        summary="Ten tasks of Permuted MNIST, as in the GPM and LMSP papers. Needs --data_dir.",
        load=load_mnist,
        network=MLP(),
        tasks=10,
        schedule=Schedule(epochs=5, batch_size=10, learning_rate=0.01),
        presets=_MNIST_PRESETS,
        published={
            "gpm": (93.91, -3.0),
            "trgp": (96.26, -1.01),
            "cuber": (97.04, -0.11),
            "lmsp": (97.48, 0.16),
        },
    ),
}
