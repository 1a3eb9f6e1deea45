"""With `max_rank`, a method's hooks are pure functions of fixed shapes."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxcl import methods, training
from jaxcl.errors import NoRoomWarning
from jaxcl.methods import Step, Variables
from tests import resumable
from tests.common import KEY, WIDTH, equations, init_params, projector
from tests.compilations import compilations

# Every task of the stream needs 4 directions of the first layer, and shares 3 with the next.
MAX_RANK = WIDTH - 1
OPTIONS = {
    "gpm": {"energy": 0.9, "energy_step": 0.01},
    "sgp": {"energy": 0.9},
    "trgp": {"energy": 0.9, "projection_threshold": 0.1},
    "cuber": {
        "energy": 0.9,
        "projection_threshold": 0.1,
        "correlation_threshold": 0.4,
        "penalty_weight": 0.01,
    },
    "lmsp": {"anchors": 2, "rank": 3, "top_k": 3, "correlation_threshold": 0.05},
    "adam_nscl": {"energy": 0.9, "moment_batch_size": 12},
    # Rounding would decide near the noise floor, and among unused inputs at a smaller fraction.
    "adns": {"first_factor": 2e3, "last_factor": 1e3, "shared_fraction": 1.0, "head_epochs": 2},
    "lrfr": {"energy": 0.9, "moment_batch_size": 12},
}
TASKS = [make().train for make in resumable.stream(3)]
SGD = optax.sgd(0.05)
every_method = pytest.mark.parametrize("name", OPTIONS)


@functools.cache  # The same method has the same step, which is then traced once.
def build(name, **changes):
    return methods.METHODS[name](**{**OPTIONS[name], "max_rank": MAX_RANK, **changes})


@functools.partial(jax.jit, static_argnums=0)
def train(rule, state, params, task):
    def step(_, carry):
        return rule.take_step(SGD, *carry, Step(KEY, task))[:3]

    variables = Variables(params, state.extra)
    start = state.plan, variables, rule.optimizer(SGD).init(variables)
    plan, variables, _ = jax.lax.fori_loop(0, 5, step, start)
    return state.replace(plan=plan, extra=variables.extra), variables.params


def learn(method, key, params, wrap=lambda hook: hook, *, tasks=3):
    """Each task's final parameters, and the method's state. `wrap` is applied to every hook."""
    state = wrap(method.init)(params, TASKS[0])
    for index, task in enumerate(TASKS[:tasks]):
        key = jax.random.fold_in(key, index)
        for hook in (method.before_task, *method.later_stages):
            state = wrap(hook)(key, state, params, task)
            state, params = train(method.step, state, method.start_params(state, params), task)
            state = wrap(method.after_epoch)(key, state, params, task)
        state, params = wrap(method.after_stages)(key, state, params, task)
        state = wrap(method.after_task)(key, state, params, task)
    return [method.task_params(state, params, index) for index in range(tasks)], state


def assert_same_run(method, ours, expected):
    chex.assert_trees_all_close(ours[0], expected[0], atol=2e-4)
    reports = [method.report(state) for _, state in (ours, expected)]
    assert reports[0][:2] == reports[1][:2]
    chex.assert_trees_all_close(*(report.diagnostics for report in reports), atol=1e-3)


@every_method
def test_a_whole_run_under_jit_and_vmap_equals_each_seeds_eager_run(name):
    method, keys = build(name), jax.random.split(KEY, 2)
    starts = [init_params(seed) for seed in range(2)]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *starts)
    # A third task chooses among several old ones, or trains in the null space that they share.
    run = functools.partial(learn, method, tasks=3 if name in ("cuber", "adns") else 2)
    together = jax.device_get(jax.jit(jax.vmap(run))(keys, stacked))
    for seed, (key, params) in enumerate(zip(keys, starts, strict=True)):
        alone = run(key, params)
        assert_same_run(method, jax.tree.map(lambda leaf, i=seed: leaf[i], together), alone)
    assert not np.allclose(*together[0][-1]["hidden"], atol=1e-2)


def test_the_merging_stage_runs_under_jit():
    run = functools.partial(learn, method := build("lmsp", merge=True), tasks=2)
    assert_same_run(method, jax.jit(run)(KEY, init_params()), run(KEY, init_params()))


@pytest.mark.parametrize(("name", "tasks"), [("cuber", 2), ("lmsp", 3), ("lrfr", 2)])
def test_hooks_that_are_jitted_one_by_one_need_no_max_rank(name, tasks):
    run = functools.partial(learn, build(name, max_rank=None), KEY, init_params(), tasks=tasks)
    eager, jitted = run(), run(jax.jit)
    chex.assert_trees_all_close(jitted[0], eager[0], atol=2e-4)


@every_method
def test_a_max_rank_that_does_not_bind_changes_no_result(name):
    fixed, padded = (learn(build(name, max_rank=r), KEY, init_params()) for r in (MAX_RANK, None))
    chex.assert_trees_all_close(fixed[0], padded[0], atol=2e-4)
    if name in ("cuber", "lmsp"):  # The masked form of every regime has been compared.
        counts = np.sum(list(build(name).report(fixed[1]).diagnostics["regimes"].values()), axis=0)
        assert counts[1:].all()


@every_method
def test_a_max_rank_that_binds_freezes_the_layers(name):
    method = build(name, max_rank=2)
    with pytest.warns(NoRoomWarning, match="more directions than max_rank=2"):
        served, state = learn(method, KEY, init_params())
    diagnostics = method.report(state).diagnostics
    assert diagnostics["ranks"] == diagnostics["widths"]
    chex.assert_tree_all_finite(served)


@every_method
@pytest.mark.parametrize("max_rank", [0, 2.5, True])
def test_max_rank_must_be_a_positive_integer(name, max_rank):
    with pytest.raises(ValueError, match="max_rank must be"):
        methods.METHODS[name](**OPTIONS[name], max_rank=max_rank)


@every_method
def test_nothing_is_compiled_from_the_fourth_task_on(name):
    counts = []
    with compilations() as names:

        def counting(make):
            return lambda: (counts.append(len(names)), make())[1]

        tasks, schedule = map(counting, resumable.stream(7)), resumable.RUNS[name][1]
        training.learn_tasks(KEY, build(name), init_params(), list(tasks), schedule=schedule)
    assert counts[3] > 0
    assert names[counts[3] :] == []


def test_a_traced_pass_over_a_task_does_not_grow_with_its_size():
    method, params = build("adam_nscl"), init_params()

    def size(examples):
        task = TASKS[0].take(np.arange(examples) % 64)
        traced = jax.make_jaxpr(method.after_task)(KEY, method.init(params, task), params, task)
        return len(list(equations(traced.jaxpr)))

    assert size(40) == size(1000)


def test_lmsps_diagnostics_change_no_result():
    runs = [learn(build("lmsp", diagnostics=on), KEY, init_params()) for on in (True, False)]
    chex.assert_trees_all_equal(runs[0][0], runs[1][0])
    measured, bare = (build("lmsp").report(state).diagnostics.keys() for _, state in runs)
    assert measured - bare == {"reconstruction_error", "relative_orthogonality"}


def test_candidates_in_half_precision_take_half_the_bytes_and_protect_as_exactly():
    options = {"max_rank": None, "correlation_threshold": 0.99, "rank": 4}
    (full, full_state), (half, state) = (
        learn(build("lmsp", candidate_dtype=dtype, **options), KEY, init_params())
        for dtype in ("float32", "float16")
    )
    chex.assert_trees_all_close(half, full, atol=2e-3)
    sizes = [
        build("lmsp").report(s).learn_bytes - s.memory.subspaces.nbytes for s in (full_state, state)
    ]
    assert sizes[0] == 2 * sizes[1] > 0
    for task in state.memory.tasks[1:]:
        for path, choice in task.choices.items():
            scaled, basis = choice.scaled.array[0], state.memory.subspaces.layers[path].basis
            np.testing.assert_allclose(projector(basis) @ np.asarray(scaled), scaled, atol=1e-5)
