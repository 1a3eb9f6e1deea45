"""General utilities for pytrees, argument checks, devices, memory and files."""
