"""Run one trial in its own process, and time it."""
