"""Starts the ranks, and ends them together however the run goes."""
