"""What every layer needs. It imports neither torch nor NumPy."""
