"""Reads a user's images, texts or feature vectors one example at a time."""
