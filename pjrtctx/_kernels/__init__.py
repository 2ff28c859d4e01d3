"""Our own CPU kernels."""
