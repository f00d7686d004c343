"""Measure the user's own training loop."""
