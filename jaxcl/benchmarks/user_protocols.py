"""Defines the training settings of each scenario for the user's own data."""

from jaxcl._scenarios.builders import class_stream, domain_stream, permuted_stream, split_stream
from jaxcl.benchmarks import presets
from jaxcl.benchmarks.definition import Benchmark

_TRAINING = {
    "epochs": None,  # Five, or a multiple for a small task. See `schedule_of`.
    "batch_size": 16,
    "evaluation_batch_size": 256,
    "learning_rate": 0.02,
    "validation_share": 0.1,
    "max_images": 0,
    "network": "auto",
    "width": 16,
}
# There is no patience: the newest task's validation loss is lowest where old ones are forgotten.
_SHARED_HEAD = {**_TRAINING, "spare_classes": 0}

USER_BENCHMARKS = {
    "own_split": Benchmark(
        summary="The classes are assigned to tasks in order, and each task has a head.",
        builder=split_stream,
        full={"tasks": 5, **_TRAINING, "patience": 2},
        small={"epochs": 2, "max_images": 1000},
        presets=presets.USER_SPLIT,
        default_method="trgp",
    ),
    "own_permute": Benchmark(
        summary="Each task shows all the data under its own permutation, and one head is shared.",
        builder=permuted_stream,
        full={"tasks": 5, "epochs": None, "batch_size": 10, "learning_rate": 0.01, "width": 100},
        small={"epochs": 1},
        presets=presets.MNIST,
    ),
    "own_classes": Benchmark(
        summary="The classes are assigned to tasks, with one shared head and no task id.",
        builder=class_stream,
        full={"tasks": 5, **_SHARED_HEAD, "shuffle_classes": False},
        small={"epochs": 2, "max_images": 1000},
        presets=presets.class_incremental(presets.USER_SPLIT),
        gives_task_id=False,
        default_method="gpm",
    ),
    "own_domains": Benchmark(
        summary="Each --dataset is a task, with the same classes, one shared head and no task id.",
        builder=domain_stream,
        full=_SHARED_HEAD,
        small={"epochs": 2, "max_images": 1000},
        presets=presets.USER_SPLIT,
        gives_task_id=False,
        default_method="gpm",
    ),
}
