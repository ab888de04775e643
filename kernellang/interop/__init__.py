"""Running code that was written for NKI, torch, ONNX Runtime or pytest."""
