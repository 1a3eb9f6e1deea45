"""Unedited models with every kind of layer, and inputs too few to fill any of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from tests.common import KEY, normal

D, VOCABULARY = 24, 32
VECTORS, SEQUENCES = (3, D), (2, 2, D)
TOKENS = "tokens"


class Model(NamedTuple):
    apply_fn: Callable
    params: Any
    shape: Any

    def inputs(self, rng):
        if self.shape == TOKENS:
            return rng.integers(0, VOCABULARY, (2, 2), np.int32)
        return normal(rng, *self.shape)


def randomized(shapes):
    """Values that are nowhere zero, so that no layer starts switched off, as LoRA does."""
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda leaf: normal(rng, *leaf.shape) / 5, shapes)


def is_shape(leaf):
    return isinstance(leaf, jax.ShapeDtypeStruct)


def filled(module):
    """An Equinox module from `filter_eval_shape`, with values in place of its shapes."""
    shapes, static = eqx.partition(module, is_shape)
    return eqx.combine(randomized(shapes), static)


def linen(module, shape):
    def make():
        inputs = Model(None, None, shape).inputs(np.random.default_rng(0))
        return Model(module.apply, randomized(jax.eval_shape(module.init, KEY, inputs)), shape)

    return make


def compact(function, shape):
    class Compact(nn.Module):
        @nn.compact
        def __call__(self, inputs):
            return function(inputs)

    return linen(Compact(), shape)


def from_nnx(build, shape, call=lambda module, inputs: module(inputs)):
    def make():
        graph, params, _ = nnx.split(nnx.eval_shape(lambda: build(nnx.Rngs(0))), nnx.Param, ...)
        # The compiler drops the drawing of the parameters, which is slow to compile.
        rest = jax.jit(lambda: nnx.state(build(nnx.Rngs(0)), nnx.Not(nnx.Param)))()

        def apply_fn(params, inputs):
            return call(nnx.merge(graph, params, rest, copy=True), inputs)

        return Model(apply_fn, randomized(params), shape)

    return make


def equinox(build, shape, call=lambda module, example: module(example)):
    def make():
        params, static = eqx.partition(eqx.filter_eval_shape(build), is_shape)

        def apply_fn(params, inputs):
            return jax.vmap(lambda example: call(eqx.combine(params, static), example))(inputs)

        return Model(apply_fn, randomized(params), shape)

    return make


def plain(function, shape, **shapes):
    def make():
        params = randomized({name: np.empty(shape) for name, shape in shapes.items()})
        return Model(lambda params, inputs: function(inputs, **params), params, shape)

    return make


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return x + nn.tanh(nn.Dense(D)(nn.LayerNorm()(x))), None


def tied(tokens):
    embed = nn.Embed(VOCABULARY, D)
    return embed.attend(nn.tanh(nn.Dense(D)(embed(tokens))))


def shared(x):
    layer = nn.Dense(D)
    return layer(nn.tanh(layer(x)))


def scanned(block, **options):
    return lambda x: nn.scan(block, length=2, **options)()(x, None)[0]


STACKED = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
BROADCAST = {"variable_broadcast": "params", "split_rngs": {"params": False}}


def nnx_stack(rngs):
    return nnx.vmap(lambda key: nnx.Linear(D, D, rngs=nnx.Rngs(key)))(jax.random.split(KEY, 2))


def nnx_scan(stack, x):
    return nnx.scan(lambda x, layer: jnp.tanh(layer(x)), out_axes=nnx.Carry)(x, stack)


def equinox_recurrence(cell, sequence):
    return jax.lax.scan(lambda h, x: (cell(x, h),) * 2, jnp.zeros(D), sequence)[1]


def unrolled(x, w_in, w_state, start):
    state = start
    for step in range(x.shape[1]):
        state = jnp.tanh(x[:, step] @ w_in + state @ w_state)
    return state


@jax.custom_vjp
def custom_vjp_dense(x, w):
    return x @ w


custom_vjp_dense.defvjp(lambda x, w: (x @ w, (x, w)), lambda r, g: (g @ r[1].T, r[0].T @ g))


@jax.custom_jvp
def custom_jvp_dense(x, w):
    return jnp.tanh(x @ w)


custom_jvp_dense.defjvp(lambda primals, tangents: jax.jvp(custom_jvp_dense.fun, primals, tangents))


def nested_scans(x, w):
    def stage(x, stack):
        return jax.lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), x, stack, reverse=True)

    return jax.lax.scan(stage, x, w)[0]


def python_loop(x, w):
    for layer in w:
        x = x + jnp.tanh(x @ layer)
    return x @ w[0]


def routed_experts(x, router, up, down):
    """Sorts the tokens by their expert, as a mixture of experts without a capacity does."""
    gates = jax.nn.softmax(x @ router)
    choices = jnp.argmax(x[:, :2], axis=-1)
    order, sizes = jnp.argsort(choices), jnp.bincount(choices, length=2)
    hidden = jnp.tanh(jax.lax.ragged_dot(x[order], up, sizes))
    return jax.lax.ragged_dot(hidden, down, sizes)[jnp.argsort(order)] * gates[:, :1]


def transposed_experts(x, w):
    """The experts are the last axis, and each sequence divides its tokens in its own way."""
    numbers = jax.lax.RaggedDotDimensionNumbers((([2], [1]), ([], [])), [1], [2])
    return jax.lax.ragged_dot_general(x, w, jnp.array([[1, 1], [0, 2]]), numbers)


def behind_a_barrier(x, w, v):
    x, w, v = jax.lax.optimization_barrier((x, w, v))
    return jnp.tanh(x @ w) @ v


def dense_with_rules(x, w, v):
    """Its functions are made anew, because JAX reads its upgrade flags when it wraps them."""
    first, second = jax.custom_vjp(custom_vjp_dense.fun), jax.custom_jvp(custom_jvp_dense.fun)
    first.defvjp(custom_vjp_dense.fwd, custom_vjp_dense.bwd)
    second.defjvp(lambda primals, tangents: jax.jvp(custom_jvp_dense.fun, primals, tangents))
    return jax.vmap(first, (0, None))(jax.vmap(second, (0, None))(x, w), v)


def checkpointed(x, w, v):
    def block(x, w):
        return jnp.tanh(checkpoint_name(x @ checkpoint_name(w, "weight"), "product"))

    policy = jax.checkpoint_policies.save_only_these_names("product")
    return jax.checkpoint(block, policy=policy)(x, w) @ v


MODELS = {
    "linen dense": compact(lambda x: nn.Dense(D)(nn.tanh(nn.Dense(D)(x))), VECTORS),
    "linen dense general": linen(nn.DenseGeneral((2, 3), axis=(-2, -1)), (3, 4, 6)),
    "linen einsum": linen(nn.Einsum((D, 2, 3), "btd,dhk->bthk"), SEQUENCES),
    "linen experts": linen(nn.Einsum((2, D, 3), "bed,edk->bek"), SEQUENCES),
    "linen attention": linen(nn.MultiHeadDotProductAttention(2), SEQUENCES),
    "linen embedding": linen(nn.Embed(VOCABULARY, D), TOKENS),
    "linen tied embedding": compact(tied, TOKENS),
    "linen shared": compact(shared, VECTORS),
    "linen gru": linen(nn.RNN(nn.GRUCell(D)), SEQUENCES),
    "linen lstm": linen(nn.RNN(nn.LSTMCell(D), reverse=True), SEQUENCES),
    "linen fused lstm": linen(nn.RNN(nn.OptimizedLSTMCell(D)), SEQUENCES),
    "linen conv lstm": linen(nn.RNN(nn.ConvLSTMCell(8, (3,))), (1, 2, 2, 8)),
    "linen conv 1d": linen(nn.Conv(4, (3,), kernel_dilation=2, padding="CAUSAL"), (1, 5, 8)),
    "linen conv 2d": linen(nn.Conv(4, (3, 2), 2, padding=((1, 0), (2, 1))), (1, 4, 3, 4)),
    "linen conv 3d": linen(nn.Conv(4, (2, 2, 2), padding="CIRCULAR"), (1, 2, 2, 1, 3)),
    "linen grouped conv": linen(nn.Conv(6, (2, 2), feature_group_count=2), (1, 2, 2, 12)),
    "linen depthwise conv": linen(nn.Conv(6, (4, 6), 2, feature_group_count=3), (1, 4, 4, 3)),
    "linen transposed conv": linen(
        nn.ConvTranspose(4, (3,), (2,), transpose_kernel=True), (1, 2, 8)
    ),
    "linen scan of a stack": compact(scanned(Block, **STACKED), VECTORS),
    "linen scan of one layer": compact(scanned(Block, **BROADCAST), VECTORS),
    "linen scan of remat": compact(scanned(nn.remat(Block), **STACKED), VECTORS),
    "linen vmap": linen(nn.vmap(nn.Dense, **STACKED)(4), SEQUENCES),
    "linen vmap of conv": linen(nn.vmap(nn.Conv, **STACKED)(4, (3,)), (2, 1, 4, 8)),
    "linen jit": linen(nn.jit(nn.Dense)(4), VECTORS),
    "nnx lora": from_nnx(lambda rngs: nnx.LoRALinear(D, 4, lora_rank=16, rngs=rngs), VECTORS),
    "nnx attention": from_nnx(
        lambda rngs: nnx.MultiHeadAttention(2, D, decode=False, rngs=rngs), SEQUENCES
    ),
    "nnx tied embedding": from_nnx(
        lambda rngs: nnx.Embed(VOCABULARY, D, rngs=rngs), TOKENS, lambda e, x: e.attend(e(x))
    ),
    "nnx lstm": from_nnx(lambda rngs: nnx.RNN(nnx.OptimizedLSTMCell(D, D, rngs=rngs)), SEQUENCES),
    "nnx conv and norm": from_nnx(
        lambda rngs: nnx.Sequential(
            nnx.Conv(8, 4, 3, rngs=rngs), nnx.BatchNorm(4, use_running_average=True, rngs=rngs)
        ),
        (1, 4, 8),
    ),
    "nnx scan": from_nnx(nnx_stack, VECTORS, nnx_scan),
    "equinox mlp": equinox(lambda: eqx.nn.MLP(D, 4, D, 1, key=KEY), VECTORS),
    "equinox attention": equinox(
        lambda: eqx.nn.MultiheadAttention(2, D, key=KEY), SEQUENCES, lambda m, x: m(x, x, x)
    ),
    "equinox embedding": equinox(
        lambda: eqx.nn.Embedding(VOCABULARY, D, key=KEY), TOKENS, lambda m, x: jax.vmap(m)(x)
    ),
    "equinox gru": equinox(lambda: eqx.nn.GRUCell(D, D, key=KEY), SEQUENCES, equinox_recurrence),
    "equinox conv": equinox(lambda: eqx.nn.Conv2d(12, 4, 2, groups=2, key=KEY), (1, 12, 3, 3)),
    "plain merged lora": plain(
        lambda x, w, a: x @ (w + 0.5 * a @ jnp.eye(2, 4)), VECTORS, w=(D, 4), a=(D, 2)
    ),
    "plain split weight": plain(
        lambda x, w: sum(jnp.tanh(x @ part) for part in jnp.split(w, 3, 1)), VECTORS, w=(D, 12)
    ),
    "plain reshaped weight": plain(
        lambda x, w: jnp.einsum("bkh,hko->bo", x, w.reshape(4, 6, 3)), (3, 6, 4), w=(D, 3)
    ),
    "plain unrolled cell": plain(unrolled, SEQUENCES, w_in=(D, D), w_state=(D, D), start=(D,)),
    "plain layers on constants": plain(
        lambda x, w, v, u, start: x @ w + start @ v + jnp.eye(3, D) @ u,
        VECTORS,
        w=(D, 2),
        u=(D, 2),
        v=(D, 2),
        start=(D,),
    ),
    "plain nested scans": plain(nested_scans, VECTORS, w=(2, 3, D, D)),
    "plain loop over a stack": plain(python_loop, VECTORS, w=(2, D, D)),
    "plain custom vjp": plain(jax.jit(custom_vjp_dense), VECTORS, w=(D, 4)),
    "plain custom jvp": plain(lambda x, w: custom_jvp_dense(x, w), VECTORS, w=(D, 4)),
    "plain ragged dot": plain(routed_experts, VECTORS, router=(D, 2), up=(2, D, D), down=(2, D, 4)),
    "plain ragged dot general": plain(transposed_experts, SEQUENCES, w=(4, D, 2)),
    "plain barrier": plain(behind_a_barrier, VECTORS, w=(D, D), v=(D, 4)),
}
# JAX has announced other primitives for these, which the fixture `upgraded_jax` turns on.
UPGRADED = {
    "remat": plain(checkpointed, VECTORS, w=(D, D), v=(D, 4)),
    "scan of remat": compact(lambda x: scanned(nn.remat(Block), **STACKED)(x), VECTORS),
    "custom derivatives": plain(dense_with_rules, SEQUENCES, w=(D, D), v=(D, 4)),
}
