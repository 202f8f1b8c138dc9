"""ONNX graphs: tracing, int8 quantization and inference. They need the extra `cramming-sas[onnx]`."""
