"""Finds and reads the data sets that users bring themselves."""
