"""The passes over a schedule with products: what runs where, and what keeps the banks up to date."""
