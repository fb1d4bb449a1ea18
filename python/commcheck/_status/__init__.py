"""Where each rank is, and so who is to blame for a stall."""
