"""jaxcl's own method, which learns as much as a limit on the old tasks' KL divergence allows."""

import functools
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import Array

from jaxcl._protection.extension.carrying import grow_tables
from jaxcl._protection.limit.collector import collect_curvature
from jaxcl._protection.limit.curvature import DAMPING, Curvature, checked_damping
from jaxcl._protection.limit.estimate import predicted_kl
from jaxcl._protection.limit.likelihoods import LIKELIHOODS
from jaxcl._utils.checks import check_choice, check_count, check_interval
from jaxcl._utils.eager import eager_check
from jaxcl._utils.pytrees import PyTree
from jaxcl._utils.shuffling import permutation
from jaxcl.errors import InputError
from jaxcl.methods.base import Method, MethodState, Report, Step, StepRule, Task, Variables
from jaxcl.methods.chains import train_params
from jaxcl.methods.task_statistics import ANY_BATCH_NORM, freeze_all_but_layers
from jaxcl.subspaces.kronecker import Factor, Kronecker
from jaxcl.transforms.limit import limit_forgetting

# Rounding the parameters may leave a projected step this far above the limit.
_ROUNDING = 1.05


class Budget(struct.PyTreeNode):
    """The plan: the old tasks' curvature, the current task's limit, and when to project.

    Attributes:
        curvature: The old tasks' curvature.
        max_kl: The current task's limit.
        size: Its number of examples.
        seen: How many of them the current pass has used.
        steps: The number of steps since the last projection, which is 0 in a step that projects.
    """

    curvature: Curvature
    max_kl: Array
    size: Array
    seen: Array
    steps: Array

    def advanced(self, batch_size: int, *, every: int) -> Self:
        """Counts a step. The last of a pass projects, since its result is evaluated and kept."""
        seen = jnp.where(self.seen + batch_size > self.size, 0, self.seen) + batch_size
        is_last = seen + batch_size > self.size
        return self.replace(seen=seen, steps=jnp.where(is_last, 0, (self.steps + 1) % every))


def kl_budget(
    *,
    max_kl: float = 0.03,
    growth: float = 1.0,
    rank: int | None = None,
    damping: tuple[float, float] = DAMPING,
    every: int = 10,
    samples: int = 2000,
    batch_size: int = 100,
    likelihood: str = "categorical",
    diagonal: tuple[str, ...] = (),
) -> Method:
    """Limits how far each new task may move the old tasks' predictions, in nats.

    This is jaxcl's own method: `collect_curvature` after each task, and `limit_forgetting` after
    the optimizer. It keeps one network, needs no task id, and its memory does not grow.

    Args:
        max_kl: The limit on the predicted KL divergence that one new task causes on an old one.
        growth: The limit on the sum of t old tasks' divergences is `max_kl` · t^`growth`. At 1 each
            has `max_kl` on average, and at 0 they share it.
        rank: How many eigenvectors each Kronecker factor keeps, or None for all.
        damping: What is added to the two factors of each layer, as in `collect_curvature`.
        every: The most steps between two projections. The last step of each pass over a task's
            examples always projects, so a loop of your own must end with a whole pass.
        samples: The number of examples from which a task's curvature is measured.
        batch_size: How many of them the model reads at a time.
        likelihood: How the outputs are read, as in `collect_curvature`.
        diagonal: Globs of the parameters that get a diagonal Fisher matrix, instead of freezing.
    """
    check_interval("max_kl", max_kl, "(0, inf)")
    check_interval("growth", growth, "[0, 1]")
    check_choice("likelihood", likelihood, LIKELIHOODS)
    damping = checked_damping(damping)
    for name, count in {"every": every, "samples": samples, "batch_size": batch_size}.items():
        check_count(name, count)
    if rank is not None:
        check_count("rank", rank)

    def init(params: PyTree, task: Task) -> MethodState:
        if likelihood == "categorical":
            _check_labels(task.labels)
        return MethodState()

    def budget(curvature: Curvature, task: Task) -> Budget:
        limit = max_kl * curvature.task_count.astype(jnp.float32) ** growth
        return Budget(curvature, limit, jnp.int32(task.size), jnp.int32(0), jnp.int32(0))

    def before_task(key: Array, state: MethodState, params: PyTree, task: Task) -> MethodState:
        if state.plan is None:
            return state
        curvature = grow_tables(state.plan.curvature, params).replace(damping=damping)
        return state.replace(plan=budget(curvature, task))

    def before_step(plan: Budget | None, variables: Variables, step: Step) -> tuple[PyTree, Step]:
        return plan and plan.advanced(step.batch.size, every=every), step

    def after_task(key: Array, state: MethodState, params: PyTree, task: Task) -> MethodState:
        previous = state.plan and state.plan.curvature
        if previous:
            _check_within(predicted_kl(previous, params), state.plan.max_kl)
        order = permutation(key, task.size)[:samples]
        size = min(batch_size, len(order))
        # Whole batches only, so that the model is compiled for one shape.
        batches = order[: len(order) // size * size].reshape(-1, size)
        curvature = collect_curvature(
            key,
            task.apply_fn,
            params,
            (task.take(indices).inputs for indices in batches),
            previous=previous,
            rank=rank,
            damping=damping,
            likelihood=likelihood,
            batch_norm=ANY_BATCH_NORM,
            diagonal=diagonal,
        )
        return MethodState(plan=budget(_with_all_lookups(curvature, params, task), task))

    def report(state: MethodState) -> Report:
        return Report(0, state.plan.curvature.nbytes if state.plan else 0, {})

    return Method(
        init=init,
        before_task=before_task,
        step=StepRule(
            before_step=before_step,
            optimizer=lambda inner: train_params(inner, _limited, projects_updates=True),
            freezes_statistics=lambda plan: plan is not None,
        ),
        after_task=after_task,
        report=report,
        records=(Budget, Curvature, Kronecker, Factor),
    )


def _limited(
    optimizer: optax.GradientTransformation, *, plan: Budget | None, **_: Any
) -> optax.GradientTransformation:
    if plan is None:
        return optimizer
    limit = limit_forgetting(plan.curvature, max_estimated_kl=plan.max_kl, stateless=True)
    update = functools.partial(limit.update, project=plan.steps == 0)
    return optax.chain(optimizer, optax.GradientTransformationExtraArgs(limit.init, update))


def _with_all_lookups(curvature: Curvature, params: PyTree, task: Task) -> Curvature:
    """Freezes every embedding row that the whole task reads. A sample would miss rare tokens."""
    if not curvature.lookups:
        return curvature
    read = freeze_all_but_layers(None, params, task).lookups
    lookups = {path: rows | read.get(path, False) for path, rows in curvature.lookups.items()}
    return curvature.replace(lookups=lookups)


@eager_check
def _check_labels(labels: Array) -> None:
    is_float = jnp.issubdtype(labels.dtype, jnp.floating)
    if is_float and not (labels.ndim > 1 and np.allclose(np.sum(labels, axis=-1), 1, atol=1e-2)):
        raise InputError(
            "The labels are neither classes nor probabilities, but kl_budget reads the outputs as "
            "the logits of a softmax, and would miss some changes. Pass likelihood='gaussian' for "
            "regression, or 'bernoulli' for independent labels."
        )


@eager_check
def _check_within(kl: Array, max_kl: Array) -> None:
    if kl > _ROUNDING * max_kl:
        raise InputError(
            f"The task ended with a predicted KL divergence of {kl:.3g}, above its limit of "
            f"{max_kl:.3g}. Its last step must project: end with a whole pass, or set every=1."
        )
