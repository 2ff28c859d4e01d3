"""Random ONNX graphs with symbolic sizes, compared with ONNX Runtime at several sizes each."""
