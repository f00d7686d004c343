"""Turn records into estimates, knees and verdicts. It needs only the results file."""
