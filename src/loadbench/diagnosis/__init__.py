"""Find where the time goes in a user's own DataLoader. Importing this does not load torch."""

from loadbench.diagnosis.process import Diagnosing, diagnose

__all__ = ["Diagnosing", "diagnose"]
