"""What users do with a kernel besides launching it."""
