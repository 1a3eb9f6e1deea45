"""Computes what protects a model's old tasks, for the optax transformations to apply."""
