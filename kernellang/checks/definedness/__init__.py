"""Definedness: which results depend on memory that nothing wrote."""
