"""Finds a model's linear layers, collects their inputs, and picks what to protect of them."""
