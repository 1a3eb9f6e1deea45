"""A projection that is built inside a jitted step, from subspaces that are its argument."""

import flax.linen as nn
import jax
import optax

import jaxcl

model, inputs = nn.Dense(4), jax.random.normal(jax.random.key(0), (3, 16))
params = model.init(jax.random.key(0), inputs)
moments = jaxcl.collect_moments(model.apply, params, [inputs])
spaces = jaxcl.principal_subspaces(moments, energy=1.0, max_rank=12, previous=None)


def constrained_sgd(spaces: jaxcl.Subspaces) -> optax.GradientTransformation:
    """SGD under a projection that keeps nothing in the optimizer's state."""
    return optax.chain(jaxcl.project_gradients(spaces, stateless=True), optax.sgd(0.1))


@jax.jit
def apply_gradients(
    params: dict, opt_state: tuple, spaces: jaxcl.Subspaces, gradients: dict
) -> tuple:
    """Returns the new parameters and state."""
    updates, opt_state = constrained_sgd(spaces).update(gradients, opt_state, params)
    return optax.apply_updates(params, updates), opt_state


opt_state = constrained_sgd(spaces).init(params)
new_params, opt_state = apply_gradients(params, opt_state, spaces, gradients=params)
assert not jax.tree.leaves(opt_state)
assert abs(model.apply(new_params, inputs) - model.apply(params, inputs)).max() < 1e-4
