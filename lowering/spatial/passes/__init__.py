"""The passes from a trace to tasks with layouts."""
