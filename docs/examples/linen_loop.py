"""A Linen text classifier learns three tasks with AdamW, in one `TrainState`."""

import flax.linen as nn
import jax
import optax
from flax.training.train_state import TrainState
from jax import Array

import jaxcl

TASKS, PADDING = 3, 0


class Classifier(nn.Module):
    """One attention block, and a head for each task. It knows nothing of jaxcl."""

    @nn.compact
    def __call__(self, tokens: Array) -> list[Array]:
        """The logits of every head."""
        is_real = tokens != PADDING
        x = nn.Embed(100, 96)(tokens)
        x += nn.MultiHeadAttention(4)(
            nn.LayerNorm()(x), mask=nn.make_attention_mask(is_real, is_real)
        )
        pooled = x.mean(axis=1, where=is_real[..., None])
        return [nn.Dense(2, name=f"head_{task}")(pooled) for task in range(TASKS)]


def make_task(task: int) -> tuple[Array, Array]:
    """Eight random sentences of three or four tokens, with random labels."""
    token_key, label_key = jax.random.split(jax.random.key(task))
    tokens = jax.random.randint(token_key, (8, 4), 1, 100).at[::2, -1].set(PADDING)
    return tokens, jax.random.randint(label_key, (8,), 0, 2)


@jax.jit
def train_step(state: TrainState, tokens: Array, labels: Array) -> tuple[TrainState, Array]:
    """An ordinary step."""

    def loss_fn(params: optax.Params) -> Array:
        logits = state.apply_fn(params, tokens)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    loss, gradients = jax.value_and_grad(loss_fn)(state.params)
    return state.apply_gradients(grads=gradients), loss


def main() -> None:
    """Learns the tasks in turn, and checks that each is kept."""
    model, example = Classifier(), make_task(0)[0]
    params = jax.jit(model.init)(jax.random.key(0), example)
    # Protection covers what `apply_fn` returns, so each task's function returns its own head only.
    apply_fns = [lambda p, x, task=task: model.apply(p, x)[task] for task in range(TASKS)]

    spaces = jaxcl.empty_subspaces(apply_fns[0], params, example)
    optimizer = jaxcl.constrain(jaxcl.project_gradients(spaces), optax.adamw(3e-3))
    state = TrainState.create(apply_fn=None, params=params, tx=optimizer)

    learnt = []
    for task, apply_fn in enumerate(apply_fns):
        tokens, labels = make_task(task)
        state = state.replace(apply_fn=apply_fn)
        for _ in range(100):
            state, loss = train_step(state, tokens, labels)
        assert loss < 0.05
        learnt.append((apply_fn, state.params, tokens))

        moments = jaxcl.collect_moments(
            apply_fn, state.params, [tokens], input_mask=lambda x: x != PADDING
        )
        spaces = jaxcl.principal_subspaces(moments, energy=1.0, previous=spaces)
        state = jaxcl.replace_subspaces(state, spaces)

    print(jaxcl.summary(spaces))
    for apply_fn, params, tokens in learnt:
        jaxcl.testing.assert_outputs_unchanged(apply_fn, params, state.params, tokens)


if __name__ == "__main__":
    main()
