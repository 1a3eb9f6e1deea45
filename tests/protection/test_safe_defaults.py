"""With default options, an old task is either kept or jaxcl says why it cannot be."""

import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization

import jaxcl
from jaxcl import methods
from tests.common import normal, orthonormal, relative_change, unrounded

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
OLD, NEW = normal(RNG, 2, 6, 32)
PARAMS = {"w": normal(RNG, 32, 32) / 6, "head": normal(RNG, 32, 2) / 6}
OTHER = {**PARAMS, "w": PARAMS["w"] + normal(RNG, 32, 32) / 100}
RULES = {
    "principal": jaxcl.principal_subspaces,
    "task": lambda moments, **options: jaxcl.task_subspaces(moments, **options)[0],
    "null": jaxcl.null_spaces,
}


def apply_fn(params, x):
    return jnp.tanh(x @ params["w"]) @ params["head"]


def linear(params, x):
    return x @ params["w"]


def projection(spaces):
    is_null = isinstance(spaces, jaxcl.NullSpaces)
    return (jaxcl.project_to_null_space if is_null else jaxcl.project_gradients)(spaces)


def stepped(spaces, params=PARAMS):
    """The parameters after one large projected step."""
    transform = projection(spaces)
    steps = optax.tree.random_like(KEY, params)
    updates, _ = transform.update(steps, transform.init(params), params)
    return optax.apply_updates(params, updates)


def leak(spaces, rows):
    """The share of a random step's effect on these rows that passes the projection."""
    rows, step = np.float64(rows), np.float64(stepped(spaces)["w"] - PARAMS["w"])
    return np.linalg.norm(rows @ step) / np.linalg.norm(rows) / 32**0.5


def test_every_function_with_previous_requires_it_and_says_what_to_pass():
    moments = jaxcl.collect_moments(apply_fn, PARAMS, [OLD])
    for call in (
        lambda: jaxcl.principal_subspaces(moments),
        lambda: jaxcl.task_subspaces(moments),
        lambda: jaxcl.null_spaces(moments),
        lambda: jaxcl.local_subspaces(KEY, None),
        lambda: jaxcl.collect_curvature(KEY, apply_fn, PARAMS, [OLD]),
    ):
        with pytest.raises(TypeError, match="previous=None for the first task"):
            call()


DIRECTIONS = orthonormal(RNG, 32, 32).T
SIGNAL = normal(RNG, 400, 3) @ DIRECTIONS[:3]
HUGE = 300 * DIRECTIONS[5:8]
HIDING = {
    "a mean": SIGNAL + 20 * DIRECTIONS[4],
    "a mean of 200": SIGNAL + 200 * DIRECTIONS[4],
    "a mean that some rows lack": SIGNAL + np.outer(np.arange(400) % 20 > 0, 50 * DIRECTIONS[4]),
    "two sites": SIGNAL + 30 * DIRECTIONS[4 + np.arange(400) % 2],
    "a huge row": np.vstack([SIGNAL, HUGE[:1]]),
    "three huge rows": np.vstack([SIGNAL, 3 * HUGE]),
    "both": np.vstack([SIGNAL + 20 * DIRECTIONS[4], 10 * HUGE[:1]]),
}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("case", HIDING)
def test_neither_a_mean_nor_huge_rows_use_up_the_energy(case, rule):
    batches = np.array_split(HIDING[case], [200])
    spaces = RULES[rule](jaxcl.collect_moments(linear, PARAMS, batches), previous=None)
    assert leak(spaces, SIGNAL) < 0.01
    assert leak(spaces, DIRECTIONS[10:]) > 0.8


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    "x",
    [
        SIGNAL + 5000 * DIRECTIONS[4],
        normal(RNG, 400, 32) + 2020 * np.eye(32, dtype="f")[0],
        normal(RNG, 400, 32) * np.where(np.arange(32), 1, 1e4).astype("f"),
    ],
    ids=["a mean", "a year", "an unscaled column"],
)
def test_a_layer_whose_inputs_float32_cannot_resolve_is_frozen(x, rule):
    with pytest.warns(jaxcl.errors.NoRoomWarning, match="Standardise the columns"):
        spaces = RULES[rule](jaxcl.collect_moments(linear, PARAMS, [x]), previous=None, energy=1.0)
    assert leak(spaces, x) == 0


@pytest.mark.parametrize(
    ("x", "rank"),
    [(SIGNAL + 0.01 * normal(RNG, 400, 32), 3), (np.tile(OLD[:1], (400, 1)), 1)],
    ids=["a signal in noise", "a constant"],
)
def test_neither_noise_nor_a_constant_input_fills_a_layer(x, rank):
    assert principal(jaxcl.collect_moments(linear, PARAMS, [x])).ranks == {"w": rank}


@pytest.mark.parametrize("rule", RULES)
def test_each_of_several_tasks_may_have_a_mean_of_its_own(rule):
    spaces, signals = None, [normal(RNG, 200, 2) @ DIRECTIONS[i : i + 2] for i in (0, 2, 4)]
    for signal, mean, scale in zip(signals, DIRECTIONS[10:], (1, 100, 0.01), strict=False):
        moments = jaxcl.collect_moments(linear, PARAMS, [scale * (signal + 20 * mean)])
        spaces = RULES[rule](moments, previous=spaces)
    assert max(leak(spaces, signal) for signal in signals) < 0.01


def test_the_published_rule_counts_the_mean_and_the_methods_keep_it():
    x = HIDING["a mean"]
    moments = jaxcl.collect_moments(linear, PARAMS, [x])
    assert jaxcl.principal_subspaces(moments, previous=None, robust=False).ranks == {"w": 1}
    task = methods.Task(linear, lambda y, _: jnp.mean(y**2), x, np.zeros(len(x), "int32"))
    for method in (methods.gpm(), methods.trgp(), methods.adam_nscl()):
        state = method.after_task(KEY, method.init(PARAMS, task), PARAMS, task)
        assert method.report(state).diagnostics["ranks"] == {"w": 1}


@pytest.mark.parametrize("rule", RULES)
def test_a_layer_that_overflows_max_rank_freezes_under_jit_and_stays_frozen(rule, tmp_path):
    @jax.jit
    def protect(x, previous):
        moments = jaxcl.update_moments(None, apply_fn, PARAMS, x)
        return RULES[rule](moments, energy=1.0, previous=previous, max_rank=8)

    first = protect(OLD, None)
    both = protect(NEW, first)
    assert leak(first, NEW) > 0.5
    assert leak(both, NEW) == leak(protect(OLD, both), NEW) == 0
    jaxcl.save(tmp_path / "both.npz", getattr(both, "protected", both))
    assert leak(jaxcl.load(tmp_path / "both.npz"), NEW) == 0


def test_a_null_space_that_was_frozen_for_a_huge_row_stays_frozen():
    huge = jaxcl.collect_moments(linear, PARAMS, [np.vstack([OLD, 1e6 * NEW[:1]])])
    with pytest.warns(jaxcl.errors.NoRoomWarning):
        first = jaxcl.null_spaces(huge, previous=None)
    with pytest.warns(jaxcl.errors.NoRoomWarning):
        both = jaxcl.null_spaces(jaxcl.collect_moments(linear, PARAMS, [NEW]), previous=first)
    assert leak(both, OLD) == 0


def from_a_file(path):
    jaxcl.save(path, jaxcl.collect_moments(apply_fn, PARAMS, [OLD]))
    jaxcl.save(path, jaxcl.principal_subspaces(jaxcl.load(path), previous=None))
    return jaxcl.load(path)


def moments():
    return jaxcl.collect_moments(apply_fn, PARAMS, [OLD])


def principal(moments):
    return jaxcl.principal_subspaces(moments, previous=None)


WAYS = {
    "moments": lambda _: principal(moments()),
    "null spaces": lambda _: jaxcl.null_spaces(moments(), previous=None),
    "samples": lambda _: jaxcl.local_subspaces(
        KEY, jaxcl.collect_samples(KEY, apply_fn, PARAMS, [OLD]), previous=None, anchors=2, rank=6
    ),
    "under jit": lambda _: principal(
        jax.jit(jaxcl.update_moments, static_argnums=1)(None, apply_fn, PARAMS, OLD)
    ),
    "from a file": from_a_file,
    "merged": lambda _: jaxcl.merge(principal(moments()), principal(moments())),
    "partly at later weights": lambda _: principal(
        jaxcl.update_moments(moments(), apply_fn, OTHER, OLD)
    ),
    "extended": lambda _: jaxcl.extend_protection(
        principal(moments()), apply_fn, PARAMS, NEW, trainable="head"
    )[0],
}


@pytest.mark.parametrize("way", WAYS)
def test_other_weights_than_the_collected_ones_are_refused(way, tmp_path):
    spaces = WAYS[way](tmp_path / "file.npz")
    with pytest.raises(ValueError, match="differ from those at which the old task was collected"):
        stepped(spaces, OTHER)
    stepped(spaces, stepped(spaces))  # As when a task is resumed with a new optimizer.
    stepped(spaces, {**PARAMS, "head": 2 * PARAMS["head"]})  # No layer reads what it computes.


def test_other_weights_are_refused_after_replacing_and_when_merging_unless_they_are_accepted():
    optimizer = jaxcl.project_gradients(jaxcl.empty_subspaces(apply_fn, OTHER, OLD))
    state = jaxcl.replace_subspaces(optimizer.init(OTHER), spaces := principal(moments()))
    with pytest.raises(ValueError, match="collected"):
        jax.jit(optimizer.update)(OTHER, state, OTHER)
    with pytest.raises(ValueError, match="different values of 'w'"):
        jaxcl.merge(jaxcl.collect_moments(apply_fn, OTHER, [NEW]), moments())
    with pytest.raises(ValueError, match="was collected, as in 'w'"):
        jaxcl.extend_protection(spaces, apply_fn, OTHER, NEW, trainable="head")
    jaxcl.extend_protection(spaces, apply_fn, stepped(spaces), NEW)
    assert np.isfinite(stepped(spaces.replace(marks=None), OTHER)["w"]).all()


COLLECTORS = {
    "moments": lambda f, p, **options: jaxcl.collect_moments(f, p, [OLD], **options),
    "samples": lambda f, p, **options: jaxcl.collect_samples(KEY, f, p, [OLD], **options),
    "curvature": lambda f, p, **options: jaxcl.collect_curvature(
        KEY, f, p, [OLD], likelihood="categorical", previous=None, **options
    ),
    "update_moments": lambda f, p, **options: jax.jit(
        lambda x: jaxcl.update_moments(None, f, p, x, **options)
    )(OLD),
    "update_samples": lambda f, p, **options: jaxcl.update_samples(KEY, None, f, p, OLD, **options),
}


def nnx_statistics():
    model = nnx.Sequential(nnx.Linear(32, 8, rngs=nnx.Rngs(0)), nnx.BatchNorm(8, rngs=nnx.Rngs(0)))
    model.eval()
    return lambda model, x: model(x), model


def closed_over_statistics():
    model = nn.Sequential([nn.Dense(8), nn.BatchNorm(use_running_average=True)])
    variables = model.init(KEY, OLD)
    return lambda p, x: model.apply({**variables, "params": p}, x), variables["params"]


def debiased_statistics():
    state = {"variance": jnp.ones(32), "steps": jnp.int32(3)}

    def model(params, x):
        scale = jnp.where(state["steps"] > 0, 1 - 0.9 ** state["steps"], 1)
        return x @ params["w"] / (jnp.sqrt(state["variance"] / scale) + 1e-5)

    return model, PARAMS


def plain_statistics():
    params = {**PARAMS, "variance": np.ones(32, np.float32)}
    return lambda p, x: x @ p["w"] / jnp.sqrt(p["variance"] + 1e-5), params


@pytest.mark.parametrize(
    "make", [nnx_statistics, closed_over_statistics, debiased_statistics, plain_statistics]
)
@pytest.mark.parametrize("collector", COLLECTORS)
def test_running_statistics_are_refused_until_the_user_says_how_they_are_handled(collector, make):
    with pytest.raises(ValueError, match=r'running statistics.*batch_norm="frozen"'):
        COLLECTORS[collector](*make())
    assert COLLECTORS[collector](*make(), batch_norm="per_task").layers


@pytest.mark.parametrize("collector", COLLECTORS)
def test_dropout_is_refused(collector):
    def with_dropout(params, x):
        return apply_fn(params, x * jax.random.bernoulli(KEY, 0.7, x.shape))

    with pytest.raises(ValueError, match="Is dropout on"):
        COLLECTORS[collector](with_dropout, PARAMS)


def test_dropout_is_found_in_the_branch_that_runs():
    def branching(params, x, is_training):
        drop = lambda: x * jax.random.bernoulli(KEY, 0.7, x.shape)  # noqa: E731
        return apply_fn(params, jax.lax.cond(is_training, drop, lambda: x))

    assert jaxcl.collect_moments(lambda p, x: branching(p, x, False), PARAMS, [OLD]).layers
    with pytest.raises(ValueError, match="Is dropout on"):
        jaxcl.collect_moments(lambda p, x: branching(p, x, True), PARAMS, [OLD])


def test_a_batch_norm_that_the_task_does_not_use_needs_no_declaration():
    model = nnx_statistics()[1]
    assert jaxcl.collect_moments(lambda model, x: model.layers[0](x), model, [OLD]).layers


def test_a_head_that_was_added_after_a_curvature_can_be_trained_again():
    first = jaxcl.collect_curvature(
        KEY, apply_fn, PARAMS, [OLD], likelihood="categorical", previous=None
    )
    params = {**PARAMS, "later": PARAMS["head"]}
    both = jaxcl.collect_curvature(
        KEY,
        lambda p, x: apply_fn({**p, "head": p["later"]}, x),
        params,
        [NEW],
        likelihood="categorical",
        previous=first,
    )
    assert jaxcl.diagnose(both)["later"].room == 1


def test_flax_restores_subspaces_and_moments_that_lack_the_later_fields():
    for value in (moments(), principal(moments())):
        stored = serialization.to_state_dict(value)
        del stored["marks"]
        for moment in stored.get("distinct", {}).values():
            del moment["unit_sum"], moment["variation"]
        restored = serialization.from_state_dict(value, stored)
        spaces = principal(restored) if isinstance(value, jaxcl.Moments) else restored
        assert restored.marks is None
        assert leak(spaces, OLD) < 1e-4


def norms(params):
    return jnp.linalg.norm(params["w"] + params["a"] @ params["b"], axis=0)


def merged_dora(params, x, detach=lambda norm: norm):
    return x @ ((params["w"] + params["a"] @ params["b"]) * params["m"] / detach(norms(params)))


def stacked_dora(params, x):
    stack = jax.tree.map(lambda array: jnp.asarray(array)[None], params)
    return jax.lax.scan(lambda x, layer: (merged_dora(layer, x), None), x, stack)[0]


@pytest.mark.parametrize(
    "model",
    [
        merged_dora,
        lambda p, x: merged_dora(p, x, jax.lax.stop_gradient),
        lambda p, x: (x @ p["w"] + x @ p["a"] @ p["b"]) * p["m"] / norms(p),
        stacked_dora,
        lambda p, x: x @ p["w"] + x @ p["a"] @ p["b"] + jnp.tanh(p["a"] @ p["b"]).sum(0) * p["m"],
    ],
    ids=["merged", "detached", "as a branch", "in a scan", "a bias from the factors"],
)
@pytest.mark.parametrize("is_collected", [True, False])
def test_an_adapter_with_another_path_to_old_outputs_is_refused(model, is_collected):
    params = {"w": PARAMS["w"], "a": normal(RNG, 32, 4), "b": np.zeros((4, 32), np.float32)}
    params["m"] = np.linalg.norm(PARAMS["w"], axis=0)
    old = (model, params) if is_collected else (linear, {"w": PARAMS["w"]})
    warnings.simplefilter("ignore", jaxcl.errors.NoRoomWarning)  # W is frozen by its norm.
    spaces = principal(jaxcl.collect_moments(*old, [OLD]))
    with pytest.raises(jaxcl.errors.InputError, match="DoRA"):
        jaxcl.extend_protection(spaces, model, params, NEW, trainable=["a", "b"])
    if is_collected:
        outputs = (unrounded(model)(p, OLD) for p in (stepped(spaces, params), params))
        assert relative_change(*outputs) < 1e-4


@pytest.mark.parametrize("rule", RULES)
def test_subspaces_that_another_solver_has_found_fit_a_restored_state(rule):
    spaces = RULES[rule](moments(), previous=None, energy=1.0)
    state = projection(spaces).init(PARAMS)

    def turned(array):  # Other signs, another basis of the same space, and other round-off.
        turn = np.eye(32, dtype=np.float32)
        turn[:6, :6] = orthonormal(RNG, 6, 6)
        return array @ turn if array.shape == (32, 32) else array

    found = jax.tree.map(turned, getattr(spaces, "protected", spaces))
    other = jaxcl.project_to_null_space(found) if rule == "null" else projection(found)
    assert np.isfinite(jax.jit(other.update)(PARAMS, state, PARAMS)[0]["w"]).all()
