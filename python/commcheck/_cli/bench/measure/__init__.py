"""What a rank's measuring thread does: join, time the calls, verify the data."""
