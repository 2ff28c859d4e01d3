"""Services of the process: variables, records, atomic writes, progress and JAX's private names."""
