"""The checks that need a run's values, added to a program as instrumentation."""
