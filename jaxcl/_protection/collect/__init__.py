"""Collects statistics of each layer's inputs from a task's batches."""
