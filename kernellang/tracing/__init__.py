"""From a Python function to a program: one trace per core."""
