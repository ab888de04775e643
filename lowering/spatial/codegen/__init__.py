"""Code generation: from tasks to scheduled instructions."""
