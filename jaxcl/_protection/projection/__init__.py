"""Chooses the subspaces that a projection protects."""
