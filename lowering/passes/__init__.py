"""Analyses and rewrites that several targets share."""
