"""Methods that project gradients off the subspaces of old tasks: LMSP and its baselines."""
