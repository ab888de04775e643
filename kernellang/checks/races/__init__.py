"""Race detection between cores, by the happens-before order of their operations."""
