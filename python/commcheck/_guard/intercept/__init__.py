"""Puts the guard between the program and torch."""
