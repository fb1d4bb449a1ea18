"""Objects as messages."""
