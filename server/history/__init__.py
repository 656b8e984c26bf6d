"""What the server keeps of the past: roll-ups of the reports, and the limits on both."""
