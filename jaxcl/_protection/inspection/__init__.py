"""Shows how well a model is protected."""
