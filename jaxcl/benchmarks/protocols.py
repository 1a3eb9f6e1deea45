"""Defines each benchmark, at its published scale and at one that suits two CPU cores."""

import dataclasses
import functools
import math
from collections.abc import Mapping

from jaxcl._data.published.catalog import CATALOG
from jaxcl._networks.architectures import AlexNet, MLPWithHeads, PreActivationResNet, ReducedResNet
from jaxcl._scenarios.builders import Design, class_stream, permuted_stream, split_stream
from jaxcl._scenarios.scenario import Normalization
from jaxcl._utils.checks import check_choice
from jaxcl.benchmarks import presets
from jaxcl.benchmarks.definition import Benchmark
from jaxcl.benchmarks.presets import Settings
from jaxcl.benchmarks.user_protocols import USER_BENCHMARKS

SCALES = ("full", "small")
# {--scenario: benchmark}, for the user's own data.
SCENARIOS = {name.removeprefix("own_"): name for name in USER_BENCHMARKS}


def _rates(**by_method: float) -> Mapping[str, Settings]:
    return {method: {"learning_rate": rate} for method, rate in by_method.items()}


def _grey(mean: float, std: float) -> Normalization:
    return Normalization((mean, mean, mean), (std, std, std))


_MNIST = Normalization((0.1307,), (0.3081,))
_CIFAR_MEAN = (125.3 / 255, 123.0 / 255, 113.9 / 255)
_CIFAR = Normalization(_CIFAR_MEAN, (63.0 / 255, 62.1 / 255, 66.7 / 255))
_IMAGENET = Normalization((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_FIVE_DATASETS = {
    "cifar10": _CIFAR,
    "mnist": _grey(0.1, 0.2752),
    "svhn": Normalization((0.4377, 0.4438, 0.4728), (0.198, 0.201, 0.197)),
    "fashion_mnist": _grey(0.2190, 0.3318),
    "notmnist": _grey(0.4254, 0.4501),
}

# The baselines' learning rates are those of the GPM paper. MEGA's is from its own paper.
_permuted_digits = functools.partial(
    Benchmark,
    builder=permuted_stream,
    design=Design(normalizations=(_MNIST,), classes=10),
    presets=presets.MNIST,
    by_method=_rates(multitask=0.1, ewc=0.03, owm=0.3, gem=0.1, agem=0.1, mega=0.1, er=0.1),
)

_SGD_WITH_PLATEAU_DECAY = {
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

_CLASS_INCREMENTAL = {
    "tasks": 5,
    "evaluation_batch_size": 256,
    "validation_share": 0.1,
    "max_images": 0,
    "shuffle_classes": False,
    "spare_classes": 0,
}


def _adam_rates(first: float, later: float, head: float) -> Settings:
    return {
        "learning_rate": first,
        "later_learning_rate": later,
        "head_learning_rate": head,
        "norm_learning_rate": head / 2,
    }


def _null_space(
    dataset: str,
    *,
    tasks: int,
    batch_size: int,
    rate: float,
    factor: float,
    adns: Settings,
    adns_rates: Settings,
    **tuned: Settings,
) -> Benchmark:
    """Returns one of the three benchmarks of the null-space methods, Adam-NSCL, AdNS and LRFR."""
    small_adns_rates = {name: round(10 * value, 10) for name, value in adns_rates.items()}
    spec, is_cifar = CATALOG[dataset].spec, dataset == "cifar100"
    norm = Normalization((0.507, 0.487, 0.441), (0.267, 0.256, 0.276)) if is_cifar else _IMAGENET
    adns = {**adns, "tasks": tasks, "head_learning_rate": adns_rates["head_learning_rate"]}
    published = presets.pre_activation_resnet(factor=factor, batch_size=batch_size, adns=adns)
    return Benchmark(
        summary=f"{spec.title} in {tasks} tasks, on a pre-activation ResNet-18.",
        datasets=(dataset,),
        builder=split_stream,
        design=Design(
            PreActivationResNet, (norm,), classes=spec.classes, tasks=tasks, augment=True
        ),
        full={
            "tasks": tasks,
            "epochs": 80,
            "batch_size": batch_size,
            "evaluation_batch_size": 100,
            "optimizer": "adam",
            **_adam_rates(rate, 5e-5, 1e-3),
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
            **_adam_rates(1e-3 if is_cifar else 5e-4, 5e-4, 1e-2),
            "milestones": (3, 6),
            "max_images": 0 if is_cifar else 1000,
            "width": 16,
        },
        presets=presets.tuned_to(published, **tuned),
        test_statistics="running",
        default_method="lrfr",
        by_method={"lrfr": {"shortcut": "plain"}, "adns": adns_rates},
        small_by_method={"adns": small_adns_rates},
        small_options={
            "adns": {
                "head_epochs": math.ceil(adns["head_epochs"] / 10),
                "head_learning_rate": small_adns_rates["head_learning_rate"],
            }
        },
    )


_CIFAR100_SPLIT = Benchmark(
    summary="CIFAR-100 in ten tasks, on AlexNet.",
    datasets=("cifar100",),
    builder=split_stream,
    design=Design(AlexNet, (_CIFAR,), classes=100, tasks=10),
    full={
        "tasks": 10,
        "epochs": 200,
        **_SGD_WITH_PLATEAU_DECAY,
        "learning_rate": 0.01,
        "patience": 6,
        "divisor": 2.0,
        "min_learning_rate": 1e-5,
        "width": 64,
    },
    # Batches of 50 divide a task's 4,750 images, so no epoch ends with a noisy step on a few.
    small={"tasks": 5, "epochs": 8, "learning_rate": 0.05, "batch_size": 50},
    presets=presets.ALEXNET,
    by_method={
        **_rates(multitask=0.05, ewc=0.05, hat=0.05, owm=0.01, agem=0.05, er=0.05, mega=0.03),
        "sgp": {"learning_rate": 0.05, "min_learning_rate": 5e-5},
    },
    test_statistics="batch",
)

BENCHMARKS: Mapping[str, Benchmark] = {
    "demo": _permuted_digits(
        summary="Five permuted tasks on 5,000 MNIST digits that come with the package.",
        datasets=("demo_digits",),
        full={"tasks": 5, "epochs": 10, "batch_size": 10, "learning_rate": 0.01},
        small={"tasks": 3, "epochs": 2},
        tuned_by_method=_rates(multitask=0.01, agem=0.01, er=0.01),
    ),
    "pmnist": _permuted_digits(
        summary="Ten tasks of Permuted MNIST, on an MLP.",
        datasets=("mnist",),
        full={"tasks": 10, "epochs": 5, "batch_size": 10, "learning_rate": 0.01},
        small={"tasks": 5, "epochs": 1},
        presets=presets.PERMUTED_MNIST,
        # The choices of `experiments.tuning`.
        tuned_by_method=_rates(finetune=3e-4, multitask=0.01, separate=0.02, agem=1e-3, er=3e-3),
    ),
    "cifar100_split": _CIFAR100_SPLIT,
    "cifar100_quick": dataclasses.replace(
        _CIFAR100_SPLIT,
        summary="CIFAR-100 in ten tasks, on a narrow AlexNet. It ranks methods in minutes.",
        full={
            **_CIFAR100_SPLIT.full,
            **_CIFAR100_SPLIT.small,
            "tasks": 10,
            "epochs": 6,
            "width": 32,
        },
        small={"tasks": 3, "epochs": 2},
        presets=presets.QUICK_ALEXNET,
        tuned_by_method=_rates(finetune=0.025, hat=0.2),  # The choices of `experiments.tuning`.
    ),
    "five_datasets": Benchmark(
        summary="CIFAR-10, MNIST, SVHN, Fashion-MNIST and notMNIST, on a reduced ResNet-18.",
        datasets=tuple(_FIVE_DATASETS),
        builder=split_stream,
        design=Design(ReducedResNet, tuple(_FIVE_DATASETS.values()), classes=10, split_seed=1),
        full={"without": "", "tasks": 5, "epochs": 100, **_SGD_WITH_PLATEAU_DECAY},
        small={"epochs": 4, "max_images": 4000},
        presets=presets.reduced_resnet(energy=0.965, capacity=3000, sgp_alpha=10.0),
        by_method=_rates(ewc=0.03),
        test_statistics="batch",
    ),
    "mini_imagenet": Benchmark(
        summary="MiniImageNet in twenty tasks, on a reduced ResNet-18.",
        datasets=("mini_imagenet",),
        builder=split_stream,
        design=Design(
            functools.partial(ReducedResNet, stem_stride=2),
            (_IMAGENET,),
            classes=100,
            tasks=20,
            shuffles_classes=True,
        ),
        full={"tasks": 20, "epochs": 200, **_SGD_WITH_PLATEAU_DECAY, "validation_share": 0.02},
        small={"tasks": 5, "epochs": 4},
        presets=presets.reduced_resnet(energy=0.985, capacity=500, sgp_alpha=1.0),
        by_method=_rates(ewc=0.03),
        test_statistics="batch",
    ),
    "cifar100_10": _null_space(
        "cifar100",
        tasks=10,
        batch_size=32,
        rate=1e-4,
        factor=10.0,
        adns=presets.adns(factors=(160.0, 150.0), weight=0.5, head_epochs=10),
        adns_rates=_adam_rates(2e-4, 1e-4, 2e-3),
    ),
    "cifar100_20": _null_space(
        "cifar100",
        tasks=20,
        batch_size=16,
        rate=1e-4,
        factor=30.0,
        adns=presets.adns(factors=(180.0, 150.0), weight=1.0, head_epochs=15),
        adns_rates=_adam_rates(1e-4, 5e-5, 1e-3),
        adam_nscl={"merge": True},  # It wins in `experiments.merging`.
    ),
    "tiny_imagenet_25": _null_space(
        "tiny_imagenet",
        tasks=25,
        batch_size=16,
        rate=5e-5,
        factor=10.0,
        adns=presets.adns(factors=(20.0, 5.0), weight=0.8, head_epochs=15),
        adns_rates=_adam_rates(1e-4, 1e-4, 2e-3),
    ),
    "split_mnist": Benchmark(
        summary="MNIST in five class-incremental tasks, on an MLP with one head and no task id.",
        datasets=("mnist",),
        builder=class_stream,
        design=Design(MLPWithHeads, (_MNIST,), classes=10, tasks=5),
        full={
            **_CLASS_INCREMENTAL,
            "epochs": 1,
            "batch_size": 10,
            "learning_rate": 0.01,
            "width": 16,
        },
        small={"max_images": 1000},
        presets=presets.class_incremental(presets.MNIST),
        gives_task_id=False,
        default_method="gpm",
    ),
    # Its batch norm has running statistics, since those of a test batch would reveal its task.
    "split_cifar10": Benchmark(
        summary="CIFAR-10 in five class-incremental tasks, on a ResNet-18 with one head.",
        datasets=("cifar10",),
        builder=class_stream,
        design=Design(PreActivationResNet, (_CIFAR,), classes=10, tasks=5, augment=True),
        full={
            **_CLASS_INCREMENTAL,
            "epochs": 50,
            "batch_size": 32,
            "learning_rate": 0.03,
            "width": 64,
        },
        small={"epochs": 2, "max_images": 2000, "width": 8},
        presets=presets.class_incremental(
            presets.pre_activation_resnet(factor=10.0, batch_size=32, shared_head=True)
        ),
        test_statistics="running",
        gives_task_id=False,
        default_method="gpm",
    ),
}


def find_benchmark(name: str) -> Benchmark:
    """Returns the benchmark of that name, which may be that of a scenario for the user's data."""
    if name not in USER_BENCHMARKS:
        check_choice("benchmark", name, BENCHMARKS)
    return {**BENCHMARKS, **USER_BENCHMARKS}[name]
