"""The machines. Internal."""
