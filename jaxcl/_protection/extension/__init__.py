"""Carries protection over to a model that has changed."""
