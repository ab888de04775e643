"""Targets, options, and the way of arrays into and out of a launch."""
