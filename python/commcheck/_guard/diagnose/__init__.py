"""Follows up on calls that are not agreed, and gets each fault to the program."""
