"""The jax target's description."""
