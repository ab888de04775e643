"""Analyses and rewrites of the IR that know no machine, so that any target can use them."""
