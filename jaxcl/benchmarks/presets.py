"""Each method's settings on the benchmarks, where they differ from its defaults."""

import functools
from collections.abc import Mapping
from typing import Any, TypeAlias

from jaxcl._networks.architectures import BLOCK_NAMES

# "large" is "tuned" with LMSP at the size that its paper gives it, and with plain steps on Q.
PRESETS = ("tuned", "paper", "large")

Settings: TypeAlias = Mapping[str, Any]
# {preset: {method: settings}}
Presets: TypeAlias = Mapping[str, Mapping[str, Settings]]

_ENERGY = {"energy": (0.95, 0.99, 0.99)}
# Tasks that hardly conflict learn more with little damping.
_LIGHT_DAMPING = (0.01, 0.1)

_ON_MNIST: Settings = {
    "gpm": _ENERGY,
    "sgp": _ENERGY,
    "kl_budget": {
        "max_kl": 0.04,
        "damping": _LIGHT_DAMPING,
        "every": 200,
        "samples": 10_000,
        "batch_size": 2000,
    },
    "trgp": {**_ENERGY, "projection_threshold": 0.2},
}

_LMSP_ON_MNIST: Settings = {"scaling_rank": (128, 100, 100), "samples": 1000}
_TUNED_ON_MNIST: Settings = {
    **_ON_MNIST,
    "cuber": {**_ENERGY, "projection_threshold": 0.2, "correlation_threshold": 0.1},
    "lmsp": {**_LMSP_ON_MNIST, "cut": 0.03, "scaling_rate": (4.0, 2.0, 0.3)},
}
_LARGE: Settings = {
    "anchors": 25,
    "rank": 25,
    "sweeps": 8,
    "max_rows": None,
    "warm_start": False,
    "whiten": False,
    "candidate_dtype": "float32",
    "diagnostics": True,
}

MNIST: Presets = {
    "paper": {
        **_ON_MNIST,
        "cuber": _ENERGY,
        # The paper gives the rank, the anchors, the kernel and a diagonal Q. It gives nothing
        # else: k, λ₂ and θ are CUBER's, and the bandwidth, the cut and λ₁ are from validation data.
        "lmsp": {
            **_LARGE,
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
    "tuned": _TUNED_ON_MNIST,
    "large": {
        **_TUNED_ON_MNIST,
        "lmsp": {**_LMSP_ON_MNIST, **_LARGE, "scaling_rate": (4.0, 0.1, 0.03)},
    },
}


def class_incremental(presets: Presets) -> Presets:
    """Returns the presets for tasks that bring new classes to a shared head.

    They conflict with the old tasks, so `kl_budget` needs its default damping. Its default limit is
    from Split MNIST's validation data.
    """
    return {preset: {**settings, "kl_budget": {}} for preset, settings in presets.items()}


def _unit_group(layer: str, norm: str, *, has_kernel: bool = True) -> tuple[str, ...]:
    """Returns the paths of the parameters that LRFR prunes together for one layer's units."""
    kernel = (f"params/{layer}/kernel",) if has_kernel else ()
    return (*kernel, f"params/{norm}/scale", f"params/{norm}/bias")


def _convolutional_presets(
    *,
    units: tuple[tuple[str, ...], ...],
    capacity: int = 1000,
    batch_size: int = 64,
    sgp_alpha: float = 10.0,
    owm: Settings | None = None,
    lmsp: Settings | None = None,
    kl_budget: Settings | None = None,
    **spaces: Any,
) -> Presets:
    """Returns the settings of the GPM, SGP, TRGP and CUBER papers for a convolutional network.

    The baselines have those of the GPM paper, with `capacity` examples for replay, of which ER
    draws as many as the protocol's `batch_size`. `lmsp` holds that method's tuned settings, if any.
    """
    shared = {
        **dict.fromkeys(("gpm", "trgp", "cuber"), spaces),
        **{method: {"capacity": capacity} for method in ("gem", "agem", "mega")},
        "er": {"capacity": capacity, "batch_size": batch_size},
        "sgp": {**spaces, "alpha": sgp_alpha},
        "ewc": {"weight": 5000.0},
        "owm": owm or {},
        "kl_budget": kl_budget or {},
        "lrfr": {"units": units},
    }
    samples = {"samples": spaces["samples"]}
    return {
        "paper": {**shared, "lmsp": {**MNIST["paper"]["lmsp"], **samples}},
        "tuned": {**shared, "lmsp": {**samples, **(lmsp or {})}},
        "large": {**shared, "lmsp": {**samples, **_LARGE}},
    }


# From the validation data of `cifar100_quick`. The reduced ResNet takes it over untuned.
_KL_ON_IMAGES = {"max_kl": 0.06, "damping": _LIGHT_DAMPING, "every": 20, "batch_size": 50}

ALEXNET = _convolutional_presets(
    energy=0.97,
    energy_step=0.003,
    samples=(24, 100, 100, 125, 125),
    capacity=2000,
    lmsp={"rank": 16, "scaling_rank": 192},
    kl_budget=_KL_ON_IMAGES,
    owm={"alpha": (1e-5, 1e-5, 1e-5, 1e-4, 1e-2), "annealing_epochs": 25, "max_norm": 10.0},
    units=tuple(_unit_group(f"layer{depth}", f"norm{depth}") for depth in range(1, 6)),
)


def tuned_to(presets: Presets, **changes: Settings) -> Presets:
    """Returns the presets with some methods' options changed, except in the preset "paper"."""
    return {
        preset: {
            **settings,
            **{name: {**settings.get(name, {}), **changes[name]} for name in changes},
        }
        for preset, settings in presets.items()
    } | {"paper": presets["paper"]}


# The choices of `experiments.tuning`, where they differ from the settings above.
_FAST_FIRST_LAYER = {"scaling_rate": (4.0, 0.3, 0.1)}
PERMUTED_MNIST = tuned_to(
    MNIST, owm={"alpha": 100.0}, trgp=_FAST_FIRST_LAYER, cuber=_FAST_FIRST_LAYER
)
_QUICK = tuned_to(ALEXNET, gpm={"energy": 0.9}, cuber={"scaling_rate": 4.0})
QUICK_ALEXNET: Presets = {
    **tuned_to(_QUICK, lmsp={"cut": 0.5}),
    "large": tuned_to(_QUICK, lmsp={"scaling_rate": 4.0})["large"],  # For plain steps on Q.
}

USER_SPLIT = _convolutional_presets(samples=128, units=(), batch_size=16)
# The examples to sample for each layer. A block's shortcut follows its two convolutions.
_RESNET_SAMPLES = (10,) * 9 + (50,) * 4 + (100,) * 7
# Returns the presets for the ResNet of 5-Datasets and MiniImageNet.
reduced_resnet = functools.partial(
    _convolutional_presets,
    samples=_RESNET_SAMPLES,
    kl_budget=_KL_ON_IMAGES,
    units=tuple(_unit_group(f"{block}/conv1", f"{block}/norm1") for block in BLOCK_NAMES),
)


def adns(*, factors: tuple[float, float], weight: float, head_epochs: int) -> Settings:
    """Returns the options in which AdNS's authors' settings differ between benchmarks."""
    return {
        "first_factor": factors[0],
        "last_factor": factors[1],
        "distillation_weight": weight,
        "head_epochs": head_epochs,
        "max_released": 1.0,  # The published rule.
    }


def pre_activation_resnet(
    *, factor: float, batch_size: int, adns: Settings | None = None, shared_head: bool = False
) -> Presets:
    """Returns the settings from the null-space methods' code, for the pre-activation ResNet."""
    covariance = {"normalize": True, "batch_mean": True, "moment_batch_size": batch_size}
    null = {**covariance, "factor": factor}
    # A block's first norm follows the residual stream, so no single kernel feeds it.
    units = tuple(
        units
        for block in BLOCK_NAMES
        for units in (
            _unit_group("", f"{block}/norm1", has_kernel=False),
            _unit_group(f"{block}/conv1", f"{block}/norm2"),
        )
    )
    # This network's real divergence is higher than AlexNet's, so it keeps the default limit.
    limit = {"every": 20, "batch_size": 50}
    # A shared head is one more layer to protect.
    others = _convolutional_presets(
        samples=_RESNET_SAMPLES + (100,) * shared_head, units=units, kl_budget=limit
    )
    # No settings are published for the baselines here. Replay draws a batch of the training size,
    # and GEM half of one for each old task.
    replay = {"capacity": 2000, "batch_size": batch_size}
    shared: dict[str, Settings] = {
        "adam_nscl": {**null, "norm_layers": "ewc"},
        "adns": {**covariance, "norm_layers": "ewc", "head_batch_size": batch_size, **(adns or {})},
        **dict.fromkeys(("agem", "mega", "er"), replay),
        "gem": {**replay, "batch_size": batch_size // 2},
    }
    paper = {**null, "units": units, "ranking": "columns", "sparsity": 0.1, "summed_loss": True}
    tuned = {**null, "units": units, "ranking": "norm_scales"}
    return {
        preset: {**others[preset], **shared, "lrfr": paper if preset == "paper" else tuned}
        for preset in PRESETS
    }
