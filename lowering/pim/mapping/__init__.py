"""Maps products to banks and instructions."""
