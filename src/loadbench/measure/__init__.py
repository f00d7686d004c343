"""Run and time one trial, on one rank or many."""
