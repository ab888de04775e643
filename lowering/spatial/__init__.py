"""The IR, compiled to MN-Core 2 instructions, and the runtime that launches them."""
