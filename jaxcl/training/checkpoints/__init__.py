"""Saves a run as it goes, and resumes it."""
