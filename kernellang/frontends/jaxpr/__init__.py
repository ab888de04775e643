"""JAX's primitives as standard ONNX. Each file of rules has a table from a primitive's name to its rule."""
