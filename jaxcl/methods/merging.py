"""BECAME's merging stage, which the projection and null-space methods take with `merge=True`.

From Li et al., "BECAME: Bayesian Continual Learning with Adaptive Model Merging" (ICML 2025). A
constraint forgets little, but also learns too little. So once a task has been trained under it, to
θ₁, it is trained again without it, to θ₂ = θ₁ + Δ. The task then keeps

    θ₁ + λΔ,   with   λ = ΔᵀFΔ / Δᵀ(F + Λ)Δ,

where F is the task's diagonal Fisher information at θ₂, and Λ is the sum of the old tasks'. That λ
minimises the sum of all tasks' losses along Δ, if each is taken as a quadratic. A task that is
fitted almost perfectly has little Fisher information, and so little protection.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from jaxcl._utils.pytrees import PyTree, leaves_by_path, replace_leaves, tree_nbytes, within
from jaxcl.errors import InputError
from jaxcl.methods.base import Hook, Method, MethodState, Report, Task, Variables
from jaxcl.methods.task_statistics import Probe, fold_batches
from jaxcl.subspaces.linalg import divide_or_zero

# λ is a ratio of sums over all parameters, so a small sample fixes it well.
_SAMPLES, _BATCH_SIZE = 1024, 32
_WRONG_ORDER = (
    "With merge=True, train after each hook in later_stages, then call `state, params = "
    "method.after_stages(key, state, params, task)`, and only then after_task."
)


class Merges(struct.PyTreeNode):
    """The memory of a method that merges.

    Attributes:
        inner: The method's own memory.
        information: {path: Λ}, in float32.
        ratios: The λ of each finished task.
        ratio: That of the current task, once it has been merged.
        start: θ₁, during the stage without the constraint, and else None.
    """

    inner: PyTree
    information: dict[str, Array] = struct.field(default_factory=dict)
    ratios: tuple[Array, ...] = ()
    ratio: Array | None = None
    start: Variables | None = None


@functools.partial(jax.jit, static_argnames="frozen")
def _gradients(params: PyTree, key: Array, batch: Task, *, frozen: bool) -> PyTree:
    return jax.grad(lambda params: batch.training_loss(params, key, frozen=frozen)[0])(params)


@jax.jit
def _add_powers(
    means: tuple[PyTree, PyTree], gradients: PyTree, share: float
) -> tuple[PyTree, PyTree]:
    gradients = optax.tree.cast(gradients, jnp.float32)
    return optax.tree.add_scale(means, share, (gradients, optax.tree.mul(gradients, gradients)))


def _fisher(
    key: Array, to_params: Callable[[PyTree], PyTree], point: PyTree, task: Task, *, frozen: bool
) -> dict[str, Array]:
    """Estimates the diagonal Fisher information of `point`, in the model `to_params(point)`.

    That is the mean square of an example's gradient. It is found from the mean and the variance of
    batches' gradients, which costs less, and suits a model that normalises by its batch.
    """
    sample_key, batches_key = jax.random.split(key)
    sample = Probe.draw(sample_key, task, _SAMPLES).batch
    # Only this small part changes its shapes from task to task, so the model compiles once.
    params, pull_back = jax.vjp(to_params, point)

    def add(means: PyTree, key: Array, batch: Task) -> PyTree:
        (gradients,) = pull_back(_gradients(params, key, batch, frozen=frozen))
        return _add_powers(means, gradients, batch.size / sample.size)

    zeros = optax.tree.zeros_like((point, point), jnp.float32)
    size = min(_BATCH_SIZE, max(2, sample.size // 8))  # A variance needs several batches.
    mean, square = fold_batches(add, zeros, batches_key, sample, size)
    squares = jax.tree.map(lambda m, s: m**2 + size * jnp.maximum(s - m**2, 0), mean, square)
    return leaves_by_path(squares)


@jax.jit
def merge_ratio(start: PyTree, end: PyTree, new: PyTree, old: PyTree) -> Array:
    """Computes λ from θ₁, θ₂, F and Λ, over the parameters that an old task depends on.

    A task's own head or scaling costs old tasks nothing, and counting its gain would buy a longer
    step of the shared weights. λ is 1 if nothing is shared, as on the first task.
    """
    squares = jax.tree.map(lambda a, b: (b - a).astype(jnp.float32) ** 2, start, end)
    gain = optax.tree.sum(jax.tree.map(lambda s, f, o: s * f * (o > 0), squares, new, old))
    cost = optax.tree.sum(optax.tree.mul(squares, old))
    return 1 - divide_or_zero(cost, gain + cost)


@jax.jit
def _without_idle_changes(start: PyTree, end: PyTree, new: PyTree, old: PyTree) -> PyTree:
    """Takes back the changes of what only old tasks read, such as the decay of their heads."""
    return jax.tree.map(
        lambda a, b, f, o: jnp.where((f == 0) & (o > 0), a, b), start, end, new, old
    )


@jax.jit
def _between(start: PyTree, end: PyTree, ratio: Array) -> PyTree:
    return jax.tree.map(lambda a, b: a + (ratio * (b - a)).astype(a.dtype), start, end)


def _inner(state: MethodState) -> MethodState:
    return state.replace(memory=state.memory.inner)


def _under_constraint(hook: Hook) -> Hook:
    """Runs a method's own hook on its own memory, except in the stage without the constraint."""

    def wrapped(key: Array, state: MethodState, params: PyTree, task: Task) -> MethodState:
        if state.memory.start is not None:
            return state
        new = hook(key, inner := _inner(state), params, task)
        return state if new is inner else new.replace(memory=state.memory.replace(inner=new.memory))

    return wrapped


def _lift_constraint(key: Array, state: MethodState, params: PyTree, task: Task) -> MethodState:
    # A copy, in case the user's step donates the weights.
    start = jax.tree.map(jnp.copy, Variables(params, state.extra))
    plan = state.plan and state.plan.replace(is_lifted=True)
    return MethodState(state.memory.replace(start=start), plan, state.extra)


def with_merging(method: Method) -> Method:
    """Adds the merging stage to a method whose plan is None or has the field `is_lifted`."""

    def init(params: PyTree, task: Task) -> MethodState:
        state = method.init(params, task)
        return state.replace(memory=Merges(state.memory))

    def after_stages(
        key: Array, state: MethodState, params: PyTree, task: Task
    ) -> tuple[MethodState, PyTree]:
        if (memory := state.memory).start is None:
            raise InputError(_WRONG_ORDER)

        def trained(shared: PyTree) -> PyTree:
            return method.step.effective_params(state.plan, Variables(shared, state.extra))

        new = _fisher(key, trained, params, task, frozen=method.step.freezes_statistics(state.plan))
        old = optax.tree.zeros_like(new)
        # Since the last task, a head may have been added, or a table of heads may have grown.
        old |= {path: within(old[path], known) for path, known in memory.information.items()}
        start = leaves_by_path(memory.start.params)
        end = _without_idle_changes(start, leaves_by_path(params), new, old)
        ratio, params = merge_ratio(start, end, new, old), replace_leaves(params, end)
        params, extra = _between(memory.start, Variables(params, state.extra), ratio)
        plan = state.plan and state.plan.replace(is_lifted=False)
        return MethodState(Merges(memory.inner, old, memory.ratios, ratio), plan, extra), params

    def after_task(key: Array, state: MethodState, params: PyTree, task: Task) -> MethodState:
        if state.memory.ratio is None:
            raise InputError(_WRONG_ORDER)
        state = _under_constraint(method.after_task)(key, state, params, task)
        # Through `task_params`, a parameter of which the task keeps its own copy costs nothing.
        served = functools.partial(task_params, state, index=len(state.memory.ratios))
        # Running statistics follow later changes of the weights only if all tasks share them.
        frozen = method.needs_task_id or method.step.freezes_statistics(state.plan)
        new = _fisher(key, served, params, task, frozen=frozen)
        information = optax.tree.add(state.memory.information, new)
        ratios = (*state.memory.ratios, state.memory.ratio)
        return state.replace(memory=Merges(state.memory.inner, information, ratios))

    def start_params(state: MethodState, params: PyTree) -> PyTree:
        is_lifted = state.memory.start is not None
        return params if is_lifted else method.start_params(_inner(state), params)

    def task_params(state: MethodState, params: PyTree, index: int) -> PyTree:
        return method.task_params(_inner(state), params, index)

    def report(state: MethodState) -> Report:
        predict_bytes, learn_bytes, diagnostics = method.report(_inner(state))
        ratios = {"merge_ratios": [float(ratio) for ratio in state.memory.ratios]}
        learn_bytes += tree_nbytes(state.memory.information)
        return Report(predict_bytes, learn_bytes, {**diagnostics, **ratios})

    return method._replace(
        init=init,
        before_task=_under_constraint(method.before_task),
        later_stages=(*map(_under_constraint, method.later_stages), _lift_constraint),
        after_epoch=_under_constraint(method.after_epoch),
        after_stages=after_stages,
        after_task=after_task,
        start_params=start_params,
        task_params=task_params,
        report=report,
        records=(*method.records, Merges, Variables),
    )
