"""Compares the ranks' calls by their hashes, and words the differences."""
