"""Finds a model's linear layers in its jaxpr, and reads their inputs and gradients."""
