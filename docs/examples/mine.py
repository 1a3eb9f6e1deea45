"""One's own network and method, for `--network=mine:Mixer` and `--method=mine:stay_close`."""

import flax.linen as nn
import jax
import optax

from jaxcl import methods


class Mixer(nn.Module):
    """Mixes an image's rows, and then all its pixels. jaxcl adds the output head."""

    hidden: int = 128
    dropout: float = 0.1

    @nn.compact
    def __call__(self, images: jax.Array, train: bool) -> jax.Array:
        """Maps images (batch, height, width, channels) to features (batch, hidden)."""
        rows = nn.gelu(nn.Dense(16)(images.reshape(*images.shape[:2], -1)))
        features = nn.gelu(nn.Dense(self.hidden)(rows.reshape(len(rows), -1)))
        return nn.Dropout(self.dropout, deterministic=not train)(features)


def stay_close(*, weight: float = 1.0) -> methods.Method:
    """Penalises the squared distance from the last task's parameters."""

    def penalty(plan: optax.Params, variables: methods.Variables, step: methods.Step) -> jax.Array:
        change = [] if plan is None else optax.tree.sub(variables.params, plan)
        return weight * optax.tree.norm(change, squared=True)

    return methods.Method(
        step=methods.StepRule(penalty=penalty),
        after_task=lambda key, state, params, task: state.replace(plan=params),
    )


if __name__ == "__main__":
    images = jax.numpy.ones((2, 28, 28, 1))
    features, _ = Mixer().init_with_output(jax.random.key(0), images, train=False)
    assert features.shape == (2, 128)
