"""Sampled simulation: times a large program from a few of its stretches, without inlining the rest.

It rests on locality. SBUF's free list is a FIFO, so work overlaps only with work at most one cycle of that list away.
A stretch of code therefore adds the same time wherever it has the same code before it and after it.

`segments` turns each core's calls and repeats into a sequence of small segments. `contexts` finds those with equal
surroundings and picks samples of them. `reduction` inlines the samples and their surroundings into a reduced program,
and `extrapolation` charges each segment the mean of its samples and estimates the error of that. `refinement` repeats
the last three with more samples while that error is too large.
"""
