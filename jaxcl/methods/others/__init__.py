"""The remaining baselines: penalties, gates, OWM, and the lower and upper bounds."""
