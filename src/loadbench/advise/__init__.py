"""Results in, verdicts and recommendations out. Pure: it needs only the results file."""
