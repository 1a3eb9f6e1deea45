"""One absl module for each table or figure. Run them as `python -m experiments.NAME`."""
