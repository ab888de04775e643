"""An ONNX graph to planned calls of the library kernels, and those to the IR."""
