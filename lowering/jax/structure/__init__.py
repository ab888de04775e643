"""Finds the structure that XLA compiles: segments that are compiled once, loops, and the variables of those."""
