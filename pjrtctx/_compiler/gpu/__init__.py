"""Finds attention for cuDNN, which XLA does not do by itself."""
