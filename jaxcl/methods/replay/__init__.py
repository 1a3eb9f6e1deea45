"""Methods that store examples of old tasks, and use them in every step."""
