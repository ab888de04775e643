"""Compiled kernels and models as files."""
