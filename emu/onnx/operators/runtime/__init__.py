"""The operators that ONNX Runtime's optimiser and quantisers write."""
