"""A-GEM's correction of a gradient, as an optax transformation."""

import jax
import optax

import jaxcl

optimizer = optax.chain(jaxcl.transforms.project_to_half_space(), optax.sgd(1.0))
gradient, of_old_examples = jax.numpy.array([3.0, 1.0]), jax.numpy.array([-1.0, 0.0])
updates, _ = optimizer.update(gradient, optimizer.init(gradient), reference=of_old_examples)
assert updates.tolist() == [0, -1]  # The component that would raise the old loss is gone.
