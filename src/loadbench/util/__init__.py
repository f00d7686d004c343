"""Errors, files, parsing and formatting."""
