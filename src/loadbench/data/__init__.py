"""Recognise a path, index it, and generate the sample set."""
