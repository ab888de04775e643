"""The jax target: a program becomes a JAX function."""
