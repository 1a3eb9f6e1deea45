"""Small runs with checkpoints, for this process and for its children.

`python -m tests.resumable FOLDER NAME` trains into the second task, and waits to be killed.
"""

import itertools
import sys
import time

import numpy as np

import tests.conftest  # noqa: F401  A child must compile as its parent does, to match it exactly.
from jaxcl import methods, training
from tests.common import KEY, WIDTH, init_params, make_task, mlp, orthonormal

MODEL = mlp
BASIS = orthonormal(np.random.default_rng(0), WIDTH, WIDTH)
# Each epoch has two chunks, since its last batch is short.
SGD = training.Schedule(epochs=2, batch_size=12, learning_rate=0.05, patience=1)
ADAM = training.Schedule(epochs=2, batch_size=12, learning_rate=0.01, optimizer="adam")
_SMALL = {"anchors": 3, "rank": 4, "top_k": 2}
LMSP_OPTIONS = {
    "lmsp": {**_SMALL, "correlation_threshold": 0.05},
    "lmsp_fixed": {**_SMALL, "max_rank": WIDTH, "candidate_dtype": "float16"},
}
RUNS = {
    "finetune": (methods.finetune(), ADAM),
    "gpm": (methods.gpm(energy=0.9), SGD),
    "trgp": (methods.trgp(energy=0.9, projection_threshold=0.1), SGD),
    "cuber": (methods.cuber(energy=0.9, projection_threshold=0.1, penalty_weight=0.01), SGD),
    **{name: (methods.lmsp(**options), SGD) for name, options in LMSP_OPTIONS.items()},
    "lmsp_merging": (methods.lmsp(**_SMALL, merge=True), SGD),
    "lrfr_merging": (methods.lrfr(energy=0.9, merge=True), ADAM),
    "adam_nscl": (methods.adam_nscl(energy=0.9), ADAM),
    "adns": (methods.adns(first_factor=3.0, last_factor=2.0, tasks=3, head_epochs=2), ADAM),
    "lrfr": (methods.lrfr(energy=0.9), ADAM),
    "kl_budget": (methods.kl_budget(max_kl=0.002, every=4, batch_size=32), SGD),
    "sgp": (methods.sgp(energy=0.9), SGD),
    "owm": (methods.owm(alpha=0.1, annealing_epochs=2), SGD),
    "ewc": (methods.ewc(weight=10.0), ADAM),
    "mas": (methods.mas(), SGD),
    "hat": (methods.hat(), SGD),
    "gem": (methods.gem(capacity=30, batch_size=8), SGD),
    "agem": (methods.agem(capacity=30, batch_size=8), ADAM),
    "mega": (methods.mega(capacity=30, batch_size=8), SGD),
    "er": (methods.er(capacity=30, batch_size=4), SGD),
    "multitask": (methods.multitask(), SGD),
    "separate": (methods.separate(), ADAM),
}


def stream(count):
    tasks = [
        make_task(i, BASIS[:, i : i + 4], apply_fn=MODEL, teacher_seed=7) for i in range(count)
    ]
    return [lambda task=task: training.TaskData(task, task, task) for task in tasks]


def run(name, folder=None, *, count=3, tasks=None, on_note=None, interval=1e9, settings=None):
    """`on_note(number, progress)` is called after each chance to save, and may raise."""
    (method, schedule), params, tasks = RUNS[name], init_params(), tasks or stream(count)
    if folder is None:
        return training.learn_tasks(KEY, method, params, tasks, schedule=schedule)
    numbers, settings = itertools.count(), settings or {"method": name}
    with training.open_checkpoints(
        folder, method, params, settings=settings, interval=interval
    ) as opened:

        def note(progress):
            opened.note(progress)
            if on_note:
                on_note(next(numbers), progress)

        checkpoints = opened._replace(note=note)
        return training.learn_tasks(
            KEY, method, params, tasks, schedule=schedule, checkpoints=checkpoints
        )


def is_within(progress, *, task, stage=0):
    """Whether the run is in the middle of a task's last epoch."""
    at = progress.position
    return progress.tasks == task - 1 and at is not None and at[:3] == (stage, 1, 5)


if __name__ == "__main__":

    def wait(number, progress):
        if is_within(progress, task=2):
            print("waiting", flush=True)
            time.sleep(600)

    run(sys.argv[2], sys.argv[1], on_note=wait, interval=0)
