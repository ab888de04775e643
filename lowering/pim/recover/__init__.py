"""Recovers whole matrix products from a program's tiles."""
