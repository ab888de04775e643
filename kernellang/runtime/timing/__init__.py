"""The profile of a call of traced programs, and how a launch reaches the open recordings."""
