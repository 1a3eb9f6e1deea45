"""The optax transformations."""
