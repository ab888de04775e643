"""What instructions do to data."""
