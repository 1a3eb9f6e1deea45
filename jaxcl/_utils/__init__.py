"""Helpers that know nothing of continual learning: pytrees, checks, devices and files."""
