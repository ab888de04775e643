"""The IR's scalar functions in the chip's own operations."""
