"""Choose each next trial."""
