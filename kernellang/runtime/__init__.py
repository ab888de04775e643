"""A kernel's launch: the trace cache and its guards, calling conventions, and argument binding."""
