"""The array interface over NumPy and our kernels, and the interpreter that runs graphs on it."""
