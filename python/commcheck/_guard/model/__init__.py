"""The guard's record of this rank's plain calls."""
