"""Tunes the limit on forgetting, and compares its estimate with the measured KL divergence."""
