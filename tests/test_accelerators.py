"""What differs on a GPU or a TPU, as far as a CPU can show it."""

import contextlib
import functools
import tomllib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize

import jaxcl
from jaxcl import methods, training
from jaxcl._tracing.gradients import layer_gradients
from jaxcl.cli import jax_setup
from jaxcl.methods import Step, Variables
from jaxcl.runs.results import describe_environment
from jaxcl.subspaces import linalg
from jaxcl.subspaces.ellipsoid import kept_fractions
from jaxcl.training import epochs
from jaxcl.training.optimizers import Rates
from jaxcl.transforms import reference_gradients
from tests import resumable
from tests.common import (
    KEY,
    WIDTH,
    assert_full_precision,
    equations,
    init_params,
    make_task,
    mlp,
    normal,
    unrounded,
)
from tests.methods.test_pure import OPTIONS, TASKS, build
from tests.training.test_devices import second_task

INPUTS = normal(np.random.default_rng(0), 5, WIDTH)
PARAMS = init_params()
# A part of the key of JAX's caches, so that code with a failing solver is kept apart from the rest.
FAILING_SOLVER = jax.make_user_context()


def export(function, *arguments, platforms=("cuda", "tpu")):
    """Lowers a function for accelerators, and returns its program as text."""
    leaves, structure = jax.tree.flatten(arguments)

    def flat(*leaves):
        return jax.tree.leaves(function(*jax.tree.unflatten(structure, leaves)))

    exported = jax.export.export(jax.jit(flat), platforms=platforms)(*leaves)
    assert exported.platforms == platforms
    program = exported.mlir_module()
    assert "callback" not in program
    return program


def pinned_mlp(params, inputs):
    """No other test trains it, so no step that was traced for a CPU is reused."""
    hidden = jnp.tanh(jnp.dot(inputs, params["hidden"], precision="highest"))
    return jnp.dot(hidden, params["head"], precision="highest")


@pytest.mark.parametrize("name", resumable.RUNS)
def test_a_span_of_steps_is_one_exported_loop_of_pinned_products(name, monkeypatch):
    monkeypatch.setattr(resumable, "MODEL", pinned_mlp)
    problem = second_task(name)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    chunking = epochs.choose_chunking(problem, batch_size=4)
    (chunk,) = epochs.chunks(KEY, problem.task, batch_size=4, chunking=chunking)

    def span(problem):  # Reading a value back to the host would fail on a tracer.
        return epochs.run_chunk(problem, chunk, rates=Rates(0.1, 0.1, 0.1), chunking=chunking)

    def products(jaxpr):
        return sum(equation.primitive.name == "dot_general" for equation in equations(jaxpr))

    traced = jax.make_jaxpr(span)(problem)
    loop = next(e for e in equations(traced) if e.primitive.name in ("scan", "while"))
    assert loop.params.get("length") == chunk.steps == 16
    assert products(loop.params["jaxpr"]) == products(traced)
    assert_full_precision(span, problem)
    export(span, problem)


@pytest.mark.parametrize("name", OPTIONS)
def test_every_pure_task_boundary_is_exported(name):
    method = build(name)

    def boundary(key, params, old, new):
        state = method.before_task(key, method.init(params, old), params, old)
        return method.before_task(key, method.after_task(key, state, params, old), params, new)

    export(boundary, KEY, PARAMS, *TASKS[:2])


def test_the_collectors_and_rules_are_exported():
    def protect(key, params, inputs):
        moments = jaxcl.update_moments(None, mlp, params, inputs)
        samples = jaxcl.update_samples(key, None, mlp, params, inputs)
        first = jaxcl.principal_subspaces(moments, previous=None)
        local = jaxcl.local_subspaces(key, samples, anchors=2, rank=3, previous=first)
        return (
            local,
            jaxcl.task_subspaces(moments, previous=None),
            jaxcl.null_spaces(moments, previous=None),
        )

    export(protect, KEY, PARAMS, INPUTS)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("is_null", [False, True])
def test_the_readmes_optimizer_has_no_branch_and_no_loop(is_null, platform):
    moments = jaxcl.collect_moments(mlp, PARAMS, [INPUTS])
    projection = (
        jaxcl.project_to_null_space(jaxcl.null_spaces(moments, previous=None))
        if is_null
        else jaxcl.project_gradients(jaxcl.principal_subspaces(moments, previous=None))
    )
    optimizer = jaxcl.constrain(projection, optax.adamw(1e-3))
    program = export(
        optimizer.update, PARAMS, optimizer.init(PARAMS), PARAMS, platforms=(platform,)
    )
    assert not any(f"stablehlo.{name}" in program for name in ("case", "if", "while"))


@pytest.mark.parametrize("tasks", [1, 4, 12])
@pytest.mark.parametrize("spread", [1.0, 0.05])
def test_gems_solver_of_fixed_length_finds_the_minimum(tasks, spread):
    rng = np.random.default_rng(tasks)
    old = normal(rng, 30) + spread * normal(rng, tasks, 30)
    quadratic, linear = old @ old.T + 1e-3 * np.eye(tasks, dtype="f"), -30 * normal(rng, tasks)
    solve = jax.make_jaxpr(reference_gradients._minimize_by_pivoting)(quadratic, linear, 0.5)
    assert "while" not in {equation.primitive.name for equation in equations(solve.jaxpr)}
    found = np.asarray(reference_gradients._minimize_by_pivoting(quadratic, linear, 0.5), float)
    root = np.linalg.cholesky(quadratic.astype(float))
    best = scipy.optimize.lsq_linear(
        root.T, -np.linalg.solve(root, linear), (0.5, np.inf), "bvls"
    ).x
    values = [v @ quadratic @ v / 2 + linear @ v for v in (found, best)]
    assert found.min() >= 0.5
    assert values[0] == pytest.approx(values[1], rel=1e-4)


def test_an_inexact_eigensolver_does_not_inflate_a_rank(monkeypatch):
    rows = normal(np.random.default_rng(0), 24, 48)
    exact = jnp.linalg.eigh

    def jacobi(matrix):
        """Stops early, as a TPU's does, with errors of 2e-6 of the largest eigenvalue."""
        noise = normal(np.random.default_rng(1), 48, 48)
        return exact(matrix + 1e-7 * np.linalg.norm(rows, 2) ** 2 * (noise + noise.T))

    def rank(eigh):
        values, _ = eigh(rows.T @ rows)
        return np.sum(values > linalg.GRAM_NOISE_FLOOR * values.max())

    monkeypatch.setattr(jnp.linalg, "eigh", jacobi)
    assert rank(jacobi) > rank(linalg._refined_eigh) == 24


@pytest.fixture
def fail(monkeypatch):
    """Makes one of JAX's decompositions report a failure, which it does by returning NaN."""

    def make_fail(name):
        solve = getattr(jnp.linalg, name)
        monkeypatch.setattr(jnp.linalg, name, lambda *a, **k: [jnp.nan * x for x in solve(*a, **k)])
        stack.enter_context(FAILING_SOLVER(name))

    with contextlib.ExitStack() as stack:
        yield make_fail


RULES = {
    "principal": lambda moments, _: jaxcl.principal_subspaces(moments, previous=None),
    "later": lambda moments, _: jaxcl.principal_subspaces(
        moments, previous=jaxcl.empty_subspaces(mlp, PARAMS, INPUTS)
    ),
    "task": lambda moments, _: jaxcl.task_subspaces(moments, previous=None)[0],
    "null": lambda moments, _: jaxcl.null_spaces(moments, previous=None).protected,
    "local": lambda _, samples: jaxcl.local_subspaces(
        KEY, samples, anchors=2, rank=3, previous=None
    ),
}


@pytest.mark.parametrize(
    ("solver", "rules"), [("eigh", RULES), ("qr", ["later", "local"]), ("svd", ["local"])]
)
def test_a_failed_decomposition_names_its_layer_or_under_jit_poisons_it(solver, rules, fail):
    collected = [
        collect(mlp, PARAMS, [INPUTS])
        for collect in (jaxcl.collect_moments, functools.partial(jaxcl.collect_samples, KEY))
    ]
    fail(solver)
    for rule in map(RULES.get, rules):
        with pytest.raises(
            FloatingPointError, match=r"decomposition failed in layer '(hidden|head)'"
        ):
            rule(*collected)
        projection = jaxcl.project_gradients(jax.jit(rule)(*collected), stateless=True)
        assert np.isnan(projection.update(PARAMS, projection.init(PARAMS))[0]["hidden"]).all()


def test_a_decomposition_that_fails_as_a_task_starts_names_its_layer(fail):
    method = build("lmsp", max_rank=None)
    state = method.after_task(KEY, method.init(PARAMS, TASKS[0]), PARAMS, TASKS[0])
    fail("eigh")
    with pytest.raises(FloatingPointError, match="decomposition failed in layer"):
        method.before_task(KEY, state, PARAMS, TASKS[1])


def test_inputs_that_are_not_finite_under_jit_poison_the_protection():
    @jax.jit
    def protect(inputs):
        return jaxcl.principal_subspaces(
            jaxcl.update_moments(None, mlp, PARAMS, inputs), previous=None
        )

    assert np.isnan(protect(INPUTS * np.inf).layers["hidden"].basis).all()


@unrounded
def checkpointed(params, inputs):
    policy = jax.checkpoint_policies.nothing_saveable
    block = jax.checkpoint(lambda w, x: jnp.sin(jnp.tanh(x @ w)), policy=policy)
    return block(params["hidden"], inputs) @ params["head"]


def test_a_users_checkpoint_is_kept_wherever_the_model_is_differentiated():
    def policies(function, *arguments):
        traced = equations(jax.make_jaxpr(function)(*arguments).jaxpr)
        return {equation.params["policy"] for equation in traced if "policy" in equation.params}

    method, expected = methods.gpm(energy=0.9), {jax.checkpoint_policies.nothing_saveable}
    task = make_task(0, resumable.BASIS[:, :4], apply_fn=checkpointed)
    state = method.after_task(KEY, method.init(PARAMS, task), PARAMS, task)
    probe = functools.partial(layer_gradients, checkpointed, jnp.sum)
    assert policies(probe, PARAMS, task.inputs) == expected

    fast = training.fast_sgd(PARAMS, task, state, batch_size=4, method=method)
    problem, rates = fast._problem, Rates(0.1, 0.1, 0.1)
    assert "hidden" in problem.frames
    arguments = problem.constants, rates, problem.carry, KEY, jnp.arange(4)
    assert policies(epochs._take_step, *arguments) == expected

    variables, sgd = Variables(PARAMS, {}), optax.sgd(0.1)
    start = state.plan, variables, method.step.optimizer(sgd).init(variables)
    plain = method.step.take_step(sgd, *start, Step(KEY, task.take(np.arange(4))))[1].params
    fast, _ = fast.take_steps(KEY, np.arange(4)[None], learning_rate=0.1)
    np.testing.assert_allclose(fast.params["hidden"], plain["hidden"], atol=1e-6)


def test_a_point_inside_the_ellipsoid_is_kept_exactly_whatever_the_bound():
    values, bounds = {"w": jnp.ones(2)}, np.linspace(2, 50, 100, dtype=np.float32)
    kept = jax.vmap(lambda bound: kept_fractions(values, values, bound))(bounds)
    np.testing.assert_array_equal(kept["w"], 1)


@pytest.mark.parametrize("precision", [None, "highest"])
def test_results_record_the_precision_of_products(precision):
    with jax.default_matmul_precision(precision):
        assert describe_environment()["matmul_precision"] == (precision or "default")


@pytest.mark.parametrize(
    ("environment", "visible"),
    [
        ({"SLURM_NTASKS": "2", "SLURM_STEP_NUM_NODES": "2"}, "all"),
        ({"SLURM_NTASKS": "8", "SLURM_STEP_NUM_NODES": "2"}, "0"),
        ({"SLURM_NTASKS": "2", "SLURM_STEP_NUM_NODES": "2", "JAX_LOCAL_DEVICE_IDS": "0"}, "0"),
        ({}, "0"),
    ],
)
def test_under_slurm_a_hosts_only_process_gets_all_its_gpus(environment, visible, monkeypatch):
    gpus = ["jax_cuda_visible_devices", "jax_rocm_visible_devices"]
    assert set(gpus) <= jax.config.values.keys()
    settings = {}
    for name in ("SLURM_NTASKS", "SLURM_STEP_NUM_NODES", "JAX_LOCAL_DEVICE_IDS"):
        monkeypatch.delenv(name, raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    monkeypatch.setattr(
        jax.distributed, "initialize", lambda: settings.update(dict.fromkeys(gpus, "0"))
    )
    with jax_setup.on_all_devices(jax_setup.Cluster()):
        assert [settings[name] for name in gpus] == [visible] * 2


@pytest.mark.parametrize("extra", ["cuda13", "tpu"])
def test_the_extras_for_accelerators_keep_the_range_of_jax(extra):
    text = (Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8")
    project = tomllib.loads(text)["project"]
    (requirement,) = project["optional-dependencies"][extra]
    assert f"[{extra}]" in requirement
    assert requirement.replace(f"[{extra}]", "") in project["dependencies"]
