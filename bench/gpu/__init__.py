"""The parts of `make gpu-check`. `parts.py` lists them, and docs/gpu-check.md explains them."""
