"""The accuracy, agreement and speed behind docs/classifier.md."""
