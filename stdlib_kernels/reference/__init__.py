"""Each library kernel as a plain JAX function, with the same arguments less `out`, `epilogue` and `extras`."""
