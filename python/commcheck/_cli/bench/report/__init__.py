"""Rank 0's output: findings, gates, the table, the JSON and the page."""
