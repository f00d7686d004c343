"""What a results file holds. Light to import: no torch, no NumPy."""
