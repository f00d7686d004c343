"""Plan a run, and choose each next trial."""
