"""Helpers for reading, analysing and building MLIR."""
