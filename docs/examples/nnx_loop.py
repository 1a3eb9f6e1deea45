"""An NNX network with batch norm and dropout learns two tasks under one `nnx.Optimizer`."""

import jax
import optax
from flax import nnx
from jax import Array

import jaxcl


class Network(nnx.Module):
    """A small convolutional network. It knows nothing of jaxcl."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(8, 16, (3, 3), strides=2, rngs=rngs)
        self.norm = nnx.BatchNorm(16, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.05, rngs=rngs)
        self.head = nnx.Linear(64, 3, rngs=rngs)

    def __call__(self, images: Array) -> Array:
        """The logits."""
        features = self.dropout(nnx.relu(self.norm(self.conv(images))))
        return self.head(features.reshape(len(images), -1))


def make_task(task: int) -> tuple[Array, Array]:
    """Six random images with random labels."""
    image_key, label_key = jax.random.split(jax.random.key(task))
    return jax.random.normal(image_key, (6, 4, 4, 8)), jax.random.randint(label_key, (6,), 0, 3)


@nnx.jit
def train_step(model: Network, optimizer: nnx.Optimizer, images: Array, labels: Array) -> Array:
    """An ordinary step."""

    def loss_fn(model: Network) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()

    loss, gradients = nnx.value_and_grad(loss_fn)(model)
    optimizer.update(model, gradients)
    return loss


def main() -> None:
    """Learns the tasks in turn, and checks that the first is kept."""
    model, first, second = Network(nnx.Rngs(0)), make_task(0), make_task(1)
    spaces = jaxcl.empty_subspaces(Network.__call__, model, first[0])
    constrained = jaxcl.constrain(jaxcl.project_gradients(spaces), optax.adamw(1e-2))
    optimizer = nnx.Optimizer(model, constrained, wrt=nnx.Param)
    for _ in range(100):
        train_step(model, optimizer, *first)

    model.eval()
    old_model = nnx.clone(model)
    moments = jaxcl.collect_moments(Network.__call__, model, [first[0]], batch_norm="frozen")
    jaxcl.replace_subspaces(
        optimizer, jaxcl.principal_subspaces(moments, energy=1.0, previous=None)
    )

    model.dropout.train()  # The norm layer stays in evaluation mode, which freezes its statistics.
    for _ in range(100):
        loss = train_step(model, optimizer, *second)
    assert loss < 0.05

    model.eval()
    print(change := jaxcl.drift(moments, old_model, model))
    assert not change.unmeasured
    jaxcl.testing.assert_outputs_unchanged(Network.__call__, old_model, model, first[0])


if __name__ == "__main__":
    main()
