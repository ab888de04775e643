"""Analyses of the IR that know no machine: accesses, liveness and dependences."""
