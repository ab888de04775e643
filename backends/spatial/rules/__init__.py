"""What the assembler refuses: bad operands, crowded steps, hazards and races with transfers."""
