"""Finds the work that our CPU kernels can do, and replaces it by calls of them."""
