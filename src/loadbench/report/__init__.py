"""Render advice."""
