"""A kernel's launch: the trace cache, and the way of arrays into and out of a run."""
