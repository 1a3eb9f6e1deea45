"""Turns the results of runs into tables, figures and an HTML report."""
