"""Traces Python functions with JAX. Importing a module of this package imports jax."""
