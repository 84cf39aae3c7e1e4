"""A fitted model as an ONNX file. Only this package imports ``onnx``, which is an optional extra."""
