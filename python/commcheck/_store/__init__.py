"""The job's c10d store, used so that no request can block a caller for good."""
