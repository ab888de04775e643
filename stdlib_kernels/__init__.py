"""Kernels in the public language, from which the graph compiler builds models."""
