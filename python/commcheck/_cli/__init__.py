"""The `commcheck` and `commcheck-bench` commands."""
