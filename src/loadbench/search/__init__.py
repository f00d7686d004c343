"""Choose each next trial, so that a sweep finds the best setting without running the whole grid."""
