"""From the IR to a machine's program. Internal."""
