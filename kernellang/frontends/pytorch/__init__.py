"""The front end for torch: capture, decomposition into the operators that have a rule, and conversion to ONNX."""
