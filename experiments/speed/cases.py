"""The steps of `jaxcl run` in the middle of a run, at the ranks of the PyTorch baseline."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcl import Layout, Policy, Subspaces, empty_subspaces
from jaxcl._data.dataset import Examples
from jaxcl._data.published.loading import load_dataset
from jaxcl._scenarios.scenario import run_keys
from jaxcl._utils.pytrees import PyTree
from jaxcl.benchmarks import Dataset
from jaxcl.benchmarks.definition import split_protocol
from jaxcl.benchmarks.protocols import BENCHMARKS
from jaxcl.methods import METHODS, Method, MethodState, Task
from jaxcl.methods.null_space.null_step import NullPlan
from jaxcl.methods.projection.step import Constraint, identity_scalings
from jaxcl.runs.identity import schedule_of
from jaxcl.runs.settings import get_config
from jaxcl.subspaces import Subspace
from jaxcl.subspaces.basis import Complement, shrink_to_bucket, widen
from jaxcl.training import Schedule, TaskData, learn_tasks

_RNG = np.random.default_rng(0)
# The baseline's ranks on Permuted MNIST: protected, and of each of TRGP's two scaled bases.
_PROTECTED, _SCALED = (450, 100, 90), (300, 90, 70)


class Setting(NamedTuple):
    """A task that is about to be trained."""

    method: Method
    state: MethodState
    params: PyTree
    task: Task
    schedule: Schedule

    @property
    def steps(self) -> int:
        """The steps of the task, over which its preparation is spread."""
        return self.schedule.epochs * math.ceil(self.task.size / self.schedule.batch_size)


def _subspace(width: int, rank: int) -> Subspace:
    basis = np.linalg.qr(_RNG.standard_normal((width, rank), np.float32))[0]
    return shrink_to_bucket(widen(Subspace(jnp.asarray(basis), jnp.int32(rank))))


def _protecting(setting: Setting, spaces: Callable[[int, int], Any]) -> Subspaces:
    """Subspaces of one task, from `spaces(depth, width)`."""
    empty = empty_subspaces(setting.task.apply_fn, setting.params, setting.task.inputs)
    leaves = enumerate(empty.layout.layers.values())
    layers = {leaf.path: spaces(depth, leaf.width) for depth, leaf in leaves}
    return empty.replace(layers=layers, task_count=jnp.int32(1))


def _gpm_on_digits(setting: Setting) -> Setting:
    protected = _protecting(setting, lambda depth, width: _subspace(width, _PROTECTED[depth]))
    return setting._replace(state=MethodState(plan=Constraint(protected), extra={}))


def _trgp_on_digits(setting: Setting) -> Setting:
    plan, scaled = _gpm_on_digits(setting).state.plan, {}
    for path, rank in zip(plan.protected.layout.layers, _SCALED, strict=True):
        space = plan.protected.layers[path]
        inside = space.basis[:, : int(space.rank)]
        picks = [Subspace(part, jnp.int32(rank)) for part in (inside[:, :rank], inside[:, -rank:])]
        scaled[path] = jnp.stack([shrink_to_bucket(widen(pick)).basis for pick in picks])
    plan = plan.replace(scaled=scaled, scaling_rates=dict.fromkeys(scaled, 1.0))
    extra = {path: identity_scalings(bases, diagonal=False) for path, bases in scaled.items()}
    return setting._replace(state=MethodState(plan=plan, extra=extra))


def _lmsp_on_digits(setting: Setting) -> Setting:
    """The baseline has no ranks for LMSP, so it really learns four tasks first, for an epoch."""
    key, stream = jax.random.key(0), _stream("pmnist", "lmsp", "full")[0]
    tasks = [lambda make=make: _shortened(make()) for make in stream.tasks[:4]]
    schedule = dataclasses.replace(setting.schedule, epochs=1)
    learnt = learn_tasks(key, setting.method, stream.params, tasks, schedule=schedule)
    task = stream.tasks[4]().train
    state = setting.method.before_task(key, learnt.state, learnt.params, task)
    return setting._replace(state=state, params=learnt.params, task=task)


def _shortened(data: TaskData) -> TaskData:
    return TaskData(data.train.take(np.arange(10_000)), data.evaluation)


def _gpm_on_images(setting: Setting) -> Setting:
    protected = _protecting(setting, lambda _, width: _subspace(width, width // 2))
    return setting._replace(state=MethodState(plan=Constraint(protected), extra={}))


def _null_space(setting: Setting, *, one_in: int = 8) -> Setting:
    """Frees one direction in `one_in`. Norm layers go on learning under the preset's EWC term."""
    protected = _protecting(setting, lambda _, n: Complement(_subspace(n, n // one_in)))
    norms = {leaf.path: leaf for leaf in protected.layout.leaves if leaf.policy == Policy.FROZEN}
    freed = {path: dataclasses.replace(leaf, policy=Policy.FREE) for path, leaf in norms.items()}
    layout = Layout(tuple((protected.layout.by_path | freed).values()))
    ones = {path: jnp.ones(leaf.shape) for path, leaf in norms.items()}
    plan = NullPlan(protected.replace(layout=layout), importance=ones, anchors=ones)
    return setting._replace(state=MethodState(plan=plan))


class Case(NamedTuple):
    """A row of the table.

    Attributes:
        baseline: Its case in `torch_steps`.
        benchmark: The protocol.
        scale: Its scale.
        method: The method, with its default preset.
        midway: Gives a first task the state of a later one.
        round_steps: The steps of one timed round.
    """

    baseline: str
    benchmark: str
    scale: str
    method: str
    midway: Callable[[Setting], Setting]
    round_steps: int


CASES: Mapping[str, Case] = {
    "pmnist_gpm": Case("pmnist_gpm", "pmnist", "full", "gpm", _gpm_on_digits, 5400),
    "pmnist_trgp": Case("pmnist_trgp", "pmnist", "full", "trgp", _trgp_on_digits, 5400),
    "pmnist_lmsp": Case("pmnist_gpm", "pmnist", "full", "lmsp", _lmsp_on_digits, 5400),
    "alexnet_gpm": Case("alexnet_gpm", "cifar100_split", "full", "gpm", _gpm_on_images, 16),
    "resnet18_w16_nscl": Case(
        "resnet18_w16_nscl", "cifar100_10", "small", "adam_nscl", _null_space, 32
    ),
    "resnet18_w16_half": Case(
        "resnet18_w16_nscl",
        "cifar100_10",
        "small",
        "adam_nscl",
        functools.partial(_null_space, one_in=2),
        32,
    ),
    "resnet18_nscl": Case("resnet18_nscl", "cifar100_10", "full", "adam_nscl", _null_space, 6),
}


def _dataset(name: str) -> Dataset:
    """Data of the real size: the packaged digits repeated, or images of noise."""
    digits = load_dataset("demo_digits", Path())
    if name == "mnist":
        train = Examples(*(np.resize(part, (60_000, *part.shape[1:])) for part in digits.train))
        return digits._replace(train=train)
    images = _RNG.integers(256, size=(50_000, 32, 32, 3), dtype=np.uint8)
    train = Examples(images, np.arange(50_000) % 100)
    return Dataset(train, Examples(*(part[:100] for part in train)), "noise")


def _stream(benchmark: str, method: str, scale: str) -> tuple[Any, Schedule]:
    protocol = BENCHMARKS[benchmark].protocol(scale, method)
    schedule, (_, settings) = schedule_of(protocol), split_protocol(protocol)
    datasets = list(map(_dataset, BENCHMARKS[benchmark].datasets))
    return BENCHMARKS[benchmark].stream(run_keys(0)[0], datasets, **settings), schedule


def settings(case: Case) -> tuple[Setting, Setting]:
    """The case, and plain fine-tuning at its protocol."""
    stream, schedule = _stream(case.benchmark, case.method, case.scale)
    task = jax.device_put(stream.tasks[0]().train)
    plain = Setting(METHODS["finetune"](), MethodState(), stream.params, task, schedule)
    options = get_config(case.benchmark, case.method).method.to_dict()
    return case.midway(plain._replace(method=METHODS[case.method](**options))), plain
