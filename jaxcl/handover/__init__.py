"""Passes protection from whoever holds the old data to whoever trains."""
