"""What ranks post in a round, and the verdict that follows. Pure."""
