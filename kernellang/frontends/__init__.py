"""A JAX function, a torch module or an ONNX file, as one ONNX graph."""
