"""An ONNX graph, its operators, and the two ways to run them. Only `traced` imports jax."""
