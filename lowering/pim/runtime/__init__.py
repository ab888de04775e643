"""Runs a lowered program on the emulator."""
