"""Folds a kernel's Python loops into repeats while it is traced, so that memory does not grow with their passes.

Python still runs every pass. `encoding` turns the instructions into kinds and integers, `recognition` finds the loop
nests among those, and `decoding` makes functions and repeats of the nests. Inlined, they give the same instructions.
"""
