"""The benchmarks, as they were published and at a scale that suits two CPU cores."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

from jaxcl._networks.architectures import AlexNet, PreActivationResNet, ReducedResNet
from jaxcl._utils.checks import check_choice
from jaxcl.benchmarks import presets
from jaxcl.benchmarks.paper_streams import ImageStream, permuted_stream
from jaxcl.benchmarks.presets import Presets, Settings
from jaxcl.benchmarks.scenario import Colours, Stream
from jaxcl.benchmarks.user_streams import own_permuted_stream, own_split_stream

SCALES = ("full", "small")
# Every protocol has these settings, with these values unless it states others.
OPTIMIZER_DEFAULTS: Settings = {"optimizer": "sgd", "weight_decay": 0.0}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Benchmark:
    """A protocol.

    Attributes:
        summary: One line for `jaxcl list`.
        datasets: The names of its data sets.
        stream: Makes the parameters and tasks, from the settings that are not a `Schedule`'s.
        full: The published settings.
        small: How the small scale differs from them.
        presets: The methods' settings.
        test_statistics: What its batch norm uses at test time: "batch", "running" or "none".
        by_method: {method: settings}, where a method's authors changed the protocol.
    """

    summary: str
    datasets: tuple[str, ...]
    stream: Callable[..., Stream]
    full: Settings
    small: Settings
    presets: Presets
    test_statistics: str = "none"
    by_method: Mapping[str, Settings] = dataclasses.field(default_factory=dict)

    def protocol(self, scale: str, method: str) -> Settings:
        """All settings but the method's own."""
        changes = {**(self.small if scale == "small" else {}), **self.by_method.get(method, {})}
        return {**OPTIMIZER_DEFAULTS, **self.full, **changes, "evaluate_on": "test"}


def _rates(**by_method: float) -> Mapping[str, Settings]:
    return {method: {"learning_rate": rate} for method, rate in by_method.items()}


def _grey(mean: float, std: float) -> Colours:
    return Colours((mean, mean, mean), (std, std, std))


_CIFAR = Colours((125.3 / 255, 123.0 / 255, 113.9 / 255), (63.0 / 255, 62.1 / 255, 66.7 / 255))
_IMAGENET = Colours((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_FIVE_DATASETS = {
    "cifar10": _CIFAR,
    "mnist": _grey(0.1, 0.2752),
    "svhn": Colours((0.4377, 0.4438, 0.4728), (0.198, 0.201, 0.197)),
    "fashion_mnist": _grey(0.2190, 0.3318),
    "notmnist": _grey(0.4254, 0.4501),
}

# The baselines' rates are those of the GPM paper, and MEGA's its own.
_RATES_ON_DIGITS = _rates(multitask=0.1, ewc=0.03, owm=0.3, gem=0.1, agem=0.1, mega=0.1, er=0.1)

_SGD_TO_A_PLATEAU = {
    "batch_size": 64,
    "evaluation_batch_size": 64,
    "learning_rate": 0.1,
    "patience": 5,
    "divisor": 3.0,
    "min_learning_rate": 1e-3,
    "validation_share": 0.05,
    "max_images": 0,
    "width": 20,
}


def _null_space_benchmark(
    *,
    summary: str,
    dataset: str,
    tasks: int,
    classes: int,
    batch_size: int,
    learning_rate: float,
    factor: float,
) -> Benchmark:
    """One of the three benchmarks of Adam-NSCL and LRFR."""
    is_cifar = dataset == "cifar100"
    colours = Colours((0.507, 0.487, 0.441), (0.267, 0.256, 0.276)) if is_cifar else _IMAGENET
    return Benchmark(
        summary=summary,
        datasets=(dataset,),
        stream=ImageStream(
            network=PreActivationResNet,
            classes=classes,
            colours=(colours,),
            total_classes=tasks * classes,
            augment=True,
        ),
        full={
            "tasks": tasks,
            "epochs": 80,
            "batch_size": batch_size,
            "evaluation_batch_size": 100,
            "optimizer": "adam",
            "learning_rate": learning_rate,
            "later_learning_rate": 5e-5,
            "head_learning_rate": 1e-3,
            "norm_learning_rate": 5e-4,
            "weight_decay": 5e-5,
            "milestones": (30, 60),
            "validation_share": 0.0,
            "max_images": 0,
            "width": 64,
            "shortcut": "normalized",
        },
        small={
            "tasks": 5,
            "epochs": 8,
            "learning_rate": 1e-3 if is_cifar else 5e-4,
            "later_learning_rate": 5e-4,
            "head_learning_rate": 1e-2,
            "norm_learning_rate": 5e-3,
            "milestones": (3, 6),
            "max_images": 0 if is_cifar else 1000,
            "width": 16,
        },
        presets=presets.pre_activation_resnet(factor=factor, batch_size=batch_size),
        test_statistics="running",
        by_method={"lrfr": {"shortcut": "plain"}},
    )


BENCHMARKS: Mapping[str, Benchmark] = {
    "demo": Benchmark(
        summary="Five permuted tasks on 5,000 MNIST digits that come with the package.",
        datasets=("demo_digits",),
        stream=permuted_stream,
        full={"tasks": 5, "epochs": 10, "batch_size": 10, "learning_rate": 0.01},
        small={"tasks": 3, "epochs": 2},
        by_method=_RATES_ON_DIGITS,
        presets=presets.MNIST,
    ),
    "pmnist": Benchmark(
        summary="Ten tasks of Permuted MNIST, on an MLP.",
        datasets=("mnist",),
        stream=permuted_stream,
        full={"tasks": 10, "epochs": 5, "batch_size": 10, "learning_rate": 0.01},
        small={"tasks": 5, "epochs": 1},
        by_method=_RATES_ON_DIGITS,
        presets=presets.MNIST,
    ),
    "cifar100_split": Benchmark(
        summary="CIFAR-100 in ten tasks, on AlexNet.",
        datasets=("cifar100",),
        stream=ImageStream(network=AlexNet, classes=10, colours=(_CIFAR,), total_classes=100),
        full={
            "tasks": 10,
            "epochs": 200,
            **_SGD_TO_A_PLATEAU,
            "learning_rate": 0.01,
            "patience": 6,
            "divisor": 2.0,
            "min_learning_rate": 1e-5,
            "width": 64,
        },
        small={"tasks": 5, "epochs": 8, "learning_rate": 0.05},
        presets=presets.ALEXNET,
        by_method={
            **_rates(multitask=0.05, ewc=0.05, hat=0.05, owm=0.01, agem=0.05, er=0.05, mega=0.03),
            "sgp": {"learning_rate": 0.05, "min_learning_rate": 5e-5},
        },
        test_statistics="batch",
    ),
    "five_datasets": Benchmark(
        summary="CIFAR-10, MNIST, SVHN, Fashion-MNIST and notMNIST, on a reduced ResNet-18.",
        datasets=tuple(_FIVE_DATASETS),
        stream=ImageStream(
            network=ReducedResNet, classes=10, colours=tuple(_FIVE_DATASETS.values()), split_seed=1
        ),
        full={"tasks": 5, "epochs": 100, **_SGD_TO_A_PLATEAU},
        small={"epochs": 4, "max_images": 4000},
        presets=presets.reduced_resnet(energy=0.965, stored=3000, sgp_alpha=10.0),
        by_method=_rates(ewc=0.03),
        test_statistics="batch",
    ),
    "mini_imagenet": Benchmark(
        summary="MiniImageNet in twenty tasks, on a reduced ResNet-18.",
        datasets=("mini_imagenet",),
        stream=ImageStream(
            network=functools.partial(ReducedResNet, stem_stride=2),
            classes=5,
            colours=(_IMAGENET,),
            total_classes=100,
            shuffles_classes=True,
        ),
        full={"tasks": 20, "epochs": 200, **_SGD_TO_A_PLATEAU, "validation_share": 0.02},
        small={"tasks": 5, "epochs": 4},
        presets=presets.reduced_resnet(energy=0.985, stored=500, sgp_alpha=1.0),
        by_method=_rates(ewc=0.03),
        test_statistics="batch",
    ),
    "cifar100_10": _null_space_benchmark(
        summary="CIFAR-100 in ten tasks, on a pre-activation ResNet-18.",
        dataset="cifar100",
        tasks=10,
        classes=10,
        batch_size=32,
        learning_rate=1e-4,
        factor=10.0,
    ),
    "cifar100_20": _null_space_benchmark(
        summary="CIFAR-100 in twenty tasks, on a pre-activation ResNet-18.",
        dataset="cifar100",
        tasks=20,
        classes=5,
        batch_size=16,
        learning_rate=1e-4,
        factor=30.0,
    ),
    "tiny_imagenet_25": _null_space_benchmark(
        summary="TinyImageNet in 25 tasks, on a pre-activation ResNet-18.",
        dataset="tiny_imagenet",
        tasks=25,
        classes=8,
        batch_size=16,
        learning_rate=5e-5,
        factor=10.0,
    ),
}

# {--scenario: benchmark}, for the user's own data.
SCENARIOS = {"split": "own_split", "permute": "own_permute"}
_OWN = {
    "own_split": Benchmark(
        summary="The classes are dealt out in order, and each task has a head.",
        datasets=(),
        stream=own_split_stream,
        full={
            "tasks": 5,
            "epochs": 5,
            "batch_size": 16,
            "evaluation_batch_size": 256,
            "optimizer": "sgd",
            "learning_rate": 0.02,
            "patience": 2,
            "validation_share": 0.1,
            "max_images": 0,
            "network": "auto",
            "width": 16,
        },
        small={"epochs": 2, "max_images": 1000},
        presets=presets.OWN_SPLIT,
    ),
    "own_permute": Benchmark(
        summary="Each task shows all the data under its own permutation, and one head is shared.",
        datasets=(),
        stream=own_permuted_stream,
        full={"tasks": 5, "epochs": 5, "batch_size": 10, "learning_rate": 0.01, "width": 100},
        small={"epochs": 1},
        presets=presets.MNIST,
    ),
}


def find_benchmark(name: str) -> Benchmark:
    """A benchmark, or the protocol of one of the `SCENARIOS`."""
    if name not in _OWN:
        check_choice("benchmark", name, BENCHMARKS)
    return {**BENCHMARKS, **_OWN}[name]
