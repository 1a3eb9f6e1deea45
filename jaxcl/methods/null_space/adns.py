"""Advanced Null Space (AdNS), which is Adam-NSCL with three changes.

From Kong et al., "Balancing Stability and Plasticity through Advanced Null Space in Continual
Learning" (ECCV 2022), as its authors' code runs it:

    falling_factor      The threshold of the null space falls from task to task.
    shared_null_space   Updates lie in what the last null space and the new one have in common.
    fit_head, distill   A task's new head is trained alone first, and then teaches the network.
"""

import functools
from fractions import Fraction

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxcl._protection.collect.sharding import held_sharding, placed
from jaxcl._protection.projection.coverage import share_outside
from jaxcl._protection.projection.null_rule import NullSpaces, stored_basis
from jaxcl._protection.projection.spaces import (
    Subspaces,
    check_decomposed,
    close_layers,
    close_overflowing,
)
from jaxcl._tracing.model import trace_model
from jaxcl._tracing.topology import output_layers
from jaxcl._utils.checks import check_count, check_interval
from jaxcl._utils.compiling import quick_jit
from jaxcl._utils.devices import sharded
from jaxcl._utils.pytrees import PyTree, leaves_by_path, replace_leaves
from jaxcl._utils.sharding import gathered
from jaxcl.methods.base import Method, MethodState, Report, Step, Task, Variables
from jaxcl.methods.merging import with_merging
from jaxcl.methods.null_space import null_step
from jaxcl.methods.null_space.adam_nscl import adam_nscl
from jaxcl.methods.null_space.null_step import NullPlan
from jaxcl.methods.task_statistics import fold_batches
from jaxcl.subspaces.basis import Complement, Subspace, project_off
from jaxcl.subspaces.linalg import divide_or_zero, eigh
from jaxcl.transforms import project_gradients

# The weight of the covariance in `shared_null_space`: small enough to decide only ties.
_TIE_BREAK = 1e-3


class TeacherPlan(NullPlan):
    """Adam-NSCL's plan, with the parameters that `fit_head` gave for the current task."""

    teacher: PyTree = None


def adns(
    *,
    first_factor: float = 10.0,
    last_factor: float = 5.0,
    tasks: int = 10,
    shared_fraction: float = 0.9,
    max_released: float = 0.1,
    distillation_weight: float = 0.5,
    temperature: float = 2.0,
    head_epochs: int = 10,
    head_learning_rate: float = 2e-3,
    head_batch_size: int = 32,
    normalize: bool = False,
    batch_mean: bool = False,
    moment_batch_size: int = 32,
    norm_layers: str = "frozen",
    ewc_weight: float = 100.0,
    max_rank: int | None = None,
    merge: bool = False,
) -> Method:
    """Trains in a null space that all old tasks share, and distils from each task's new head.

    From Kong et al., "Balancing Stability and Plasticity through Advanced Null Space in Continual
    Learning" (ECCV 2022). The shared space is a compromise between two null spaces, so old tasks
    are protected less exactly than under `adam_nscl`. The model's outputs must be logits.

    Args:
        first_factor: a_max. After the first task, the null space has the eigenvalues
            λ ≤ a_max · λ_min, as with `factor` in `null_spaces`.
        last_factor: a_min, to which that factor falls linearly.
        tasks: T, the number of tasks after which it gets there. It then stays.
        shared_fraction: The shared space's dimension, as a fraction of the mean dimension of the
            last shared space and the new null space.
        max_released: A layer is frozen if the shared space holds more than this share of a task's
            energy. The published method has no such limit, which 1.0 gives.
        distillation_weight: β, the weight of the cross-entropy with the teacher's predictions.
        temperature: What both sets of logits are divided by in that term.
        head_epochs: For how many epochs the head is trained alone, from the second task on.
        head_learning_rate: The rate of plain SGD in those epochs.
        head_batch_size: Their batch size.
        normalize: This option and the next four are those of `adam_nscl`.
        batch_mean: Whether the covariance is that of batch means.
        moment_batch_size: The size of those batches.
        norm_layers: "frozen", "per_task" or "ewc", for biases, norm scales and running statistics.
        ewc_weight: The weight of the "ewc" penalty.
        max_rank: The most directions that a layer protects. It fixes all shapes, as in `gpm`.
        merge: As in `gpm`.
    """
    check_interval("first_factor", first_factor, "[1, inf)")
    check_interval("last_factor", last_factor, f"[1, {first_factor}]")
    check_interval("shared_fraction", shared_fraction, "(0, 1]")
    check_interval("max_released", max_released, "[0, 1]")
    check_interval("distillation_weight", distillation_weight, "[0, inf)")
    check_interval("temperature", temperature, "(0, inf)")
    check_interval("head_learning_rate", head_learning_rate, "(0, inf)")
    check_count("tasks", tasks)
    check_count("head_epochs", head_epochs)
    check_count("head_batch_size", head_batch_size)
    with_factor = functools.partial(
        adam_nscl,
        energy=None,
        normalize=normalize,
        batch_mean=batch_mean,
        moment_batch_size=moment_batch_size,
        norm_layers=norm_layers,
        ewc_weight=ewc_weight,
        stages=1,
        max_rank=max_rank,
    )
    base = with_factor(factor=first_factor)

    def before_task(key: Array, state: MethodState, params: PyTree, task: Task) -> MethodState:
        if state.memory.null is None:
            return state
        teacher = fit_head(
            key,
            state.memory.null.protected,
            params,
            task,
            epochs=head_epochs,
            learning_rate=head_learning_rate,
            batch_size=head_batch_size,
        )
        return state.replace(plan=TeacherPlan(**{**vars(state.plan), "teacher": teacher}))

    def before_step(plan: NullPlan, variables: Variables, step: Step) -> tuple[NullPlan, Step]:
        if not (isinstance(plan, TeacherPlan) and distillation_weight):
            return plan, step
        batch = distill(
            plan.teacher, step.batch, weight=distillation_weight, temperature=temperature
        )
        return plan, step._replace(batch=batch)

    def after_task(key: Array, state: MethodState, params: PyTree, task: Task) -> MethodState:
        finished, before = len(state.memory.tasks) + 1, state.memory.null
        factor = falling_factor(finished, first=first_factor, last=last_factor, tasks=tasks)
        state = with_factor(factor=factor).after_task(key, state, params, task)
        if before is None:
            return state
        shared = _shared_spaces(
            before,
            state.memory.null,
            fraction=shared_fraction,
            max_released=max_released,
            max_rank=max_rank,
        )
        return null_step.with_layers(state, shared.layers)

    method = base._replace(
        before_task=before_task,
        start_params=_start_params,
        step=base.step._replace(before_step=before_step),
        after_task=after_task,
        report=_report,
        records=(*base.records, TeacherPlan),
    )
    return with_merging(method) if merge else method


def falling_factor(finished: int, *, first: float, last: float, tasks: int) -> float:
    """Computes a = a_max − (a_max − a_min)(t − 1)/(T − 1), after t ≤ T `finished` tasks."""
    return first - (first - last) * (min(finished, tasks) - 1) / max(tasks - 1, 1)


@functools.partial(quick_jit, static_argnames="fraction")
def shared_null_space(
    old: Subspace | Complement, new: Subspace | Complement, covariance: Array, *, fraction: float
) -> tuple[Array, Array]:
    """Finds the k directions that lie closest to the null spaces of two protected subspaces.

    With B and U the bases of those null spaces, they are the leading left singular vectors of
    [B, U], which are the leading eigenvectors of B Bᵀ + U Uᵀ. k is `fraction` of the mean number
    of columns of B and U, rounded down. Many of those eigenvalues are exactly 1 or 2. Among such
    ties, directions with over about 1e-4 of the trace of `covariance` (width, width) come last.

    Returns:
        All eigenvectors (width, width) with those k last, and the number of the others.
    """
    identity = jnp.eye(old.width, dtype=covariance.dtype)
    closeness = project_off(old, identity) + project_off(new, identity)
    _, directions = eigh(closeness - _TIE_BREAK * divide_or_zero(covariance, jnp.trace(covariance)))
    # In floating point, 0.9 × 10 can fall below 9, so k is looked up in a table of exact values.
    sizes = [Fraction(str(fraction)) * total // 2 for total in range(2 * old.width + 1)]
    size = jnp.array(sizes, jnp.int32)[2 * old.width - old.rank - new.rank]
    return directions[:, ::-1], old.width - size


def _shared_spaces(
    before: NullSpaces,
    new: NullSpaces,
    *,
    fraction: float,
    max_released: float,
    max_rank: int | None,
) -> Subspaces:
    """Returns what each layer protects outside its shared null space, or freezes the layer."""
    old, layers, ranks, exposed = before.protected, dict(new.protected.layers), {}, {}
    share = functools.partial(shared_null_space, fraction=fraction)
    for path, moment in new.moments.layers.items():
        if path not in old.layers.keys() & layers.keys():
            continue
        leaf = new.protected.layout.layers[path]
        directions, ranks[path] = leaf.over_groups(share)(
            *gathered((old.layers[path], layers[path], moment.gram))
        )
        check_decomposed(path, directions)
        basis = stored_basis(directions, ranks[path], max_rank=max_rank)
        layers[path] = placed(leaf, basis, held_sharding(leaf, moment))
        # The newest task is checked apart, since it gives up most and is a small part of the sum.
        newest = moment.replace(gram=moment.gram - before.moments.layers[path].gram)
        released = (share_outside(leaf, layers[path], part) for part in (moment, newest))
        exposed[path] = jnp.maximum(*released) > max_released
    return close_layers(
        close_overflowing(new.protected.replace(layers=layers), ranks, max_rank),
        exposed,
        f"AdNS's shared null space would hold over max_released={max_released} of a task's energy. "
        "Use smaller factors or a smaller shared_fraction, or adam_nscl instead.",
    )


def fit_head(
    key: Array,
    protected: Subspaces,
    params: PyTree,
    task: Task,
    *,
    epochs: int,
    learning_rate: float,
    batch_size: int,
) -> PyTree:
    """Trains a task's head by plain SGD, with the rest of the network frozen in evaluation mode.

    The head is whatever no old task has used, and the output layers. One that old tasks share moves
    only in its null space, so these epochs protect them as the later ones do.
    """
    outputs = output_layers(trace_model(task.apply_fn, params, task.inputs))
    hidden = frozenset(protected.layout.layers.keys() - outputs)
    step = functools.partial(_head_step, protected, hidden, learning_rate)
    for epoch in range(epochs):
        params = fold_batches(step, params, jax.random.fold_in(key, epoch), task, batch_size)
    return params


@functools.partial(jax.jit, static_argnames="hidden")
def _head_step(
    protected: Subspaces,
    hidden: frozenset[str],
    learning_rate: float,
    params: PyTree,
    key: Array,
    batch: Task,
) -> PyTree:
    frozen = replace_leaves(params, {path: path in hidden for path in leaves_by_path(params)})
    projection = project_gradients(protected, frozen=frozen, stateless=True)
    optimizer = optax.chain(projection, optax.sgd(learning_rate))
    gradients = jax.grad(sharded(batch).augmented(key).loss)(params)
    updates, _ = optimizer.update(gradients, optimizer.init(params), params)
    return optax.apply_updates(params, updates)


def distill(teacher: PyTree, batch: Task, *, weight: float, temperature: float) -> Task:
    """Adds β · CE(softmax(z / τ), softmax(logits / τ)) to a batch's loss.

    z are the teacher's logits on the examples as they are stored, without augmentation. They are
    computed in each step, because a step does not know which examples its batch holds.
    """
    targets = jax.nn.softmax(batch.apply_fn(teacher, batch.inputs) / temperature)

    def loss_fn(logits: Array, labels: Array) -> Array:
        term = optax.safe_softmax_cross_entropy(logits / temperature, targets).mean()
        return batch.loss_fn(logits, labels) + weight * term

    return batch.replace(loss_fn=loss_fn)


def _start_params(state: MethodState, params: PyTree) -> PyTree:
    """Returns the teacher, from which the task's one stage starts."""
    if not isinstance(state.plan, TeacherPlan):
        return params
    return jax.tree.map(jnp.copy, state.plan.teacher)  # The user's step may donate the weights.


def _report(state: MethodState) -> Report:
    """Counts the shared null spaces too, since they do not follow from the covariance."""
    report = null_step.report_null_memory(state)
    if state.memory.null is None:
        return report
    protected = state.memory.null.protected
    return report._replace(learn_bytes=report.learn_bytes + protected.nbytes)
