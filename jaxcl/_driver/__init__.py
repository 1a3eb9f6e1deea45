"""Describes one run of the command: its settings, its identity and its results."""
