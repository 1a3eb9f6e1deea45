"""Estimates how far a change of the parameters moves the old predictions."""
