"""Defines the training settings of each scenario for the user's own data."""

from jaxcl._scenarios.builders import (
    user_class_stream,
    user_domain_stream,
    user_permuted_stream,
    user_split_stream,
)
from jaxcl.benchmarks import presets
from jaxcl.benchmarks.definition import Benchmark

# There is no patience: the newest task's validation loss is lowest where old ones are forgotten.
_SHARED_HEAD = {
    "epochs": 5,
    "batch_size": 16,
    "evaluation_batch_size": 256,
    "learning_rate": 0.02,
    "validation_share": 0.1,
    "max_images": 0,
    "network": "auto",
    "width": 16,
    "spare_classes": 0,
}

USER_BENCHMARKS = {
    "own_split": Benchmark(
        summary="The classes are assigned to tasks in order, and each task has a head.",
        datasets=(),
        stream=user_split_stream,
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
        presets=presets.USER_SPLIT,
    ),
    "own_permute": Benchmark(
        summary="Each task shows all the data under its own permutation, and one head is shared.",
        datasets=(),
        stream=user_permuted_stream,
        full={"tasks": 5, "epochs": 5, "batch_size": 10, "learning_rate": 0.01, "width": 100},
        small={"epochs": 1},
        presets=presets.MNIST,
    ),
    "own_classes": Benchmark(
        summary="The classes are assigned to tasks, with one shared head and no task id.",
        datasets=(),
        stream=user_class_stream,
        full={"tasks": 5, **_SHARED_HEAD, "shuffle_classes": False},
        small={"epochs": 2, "max_images": 1000},
        presets=presets.class_incremental(presets.USER_SPLIT),
        gives_task_id=False,
    ),
    "own_domains": Benchmark(
        summary="Each --dataset is a task, with the same classes, one shared head and no task id.",
        datasets=(),
        stream=user_domain_stream,
        full=_SHARED_HEAD,
        small={"epochs": 2, "max_images": 1000},
        presets=presets.USER_SPLIT,
        gives_task_id=False,
    ),
}
