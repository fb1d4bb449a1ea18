"""Times each rank's steps, and names a rank that keeps the others waiting."""
