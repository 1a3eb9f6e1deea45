"""Divides data into a sequence of tasks."""
