"""The array interface over JAX, for sizes that vary within a range. Only a helper imports this.

Each function of `jnp` and `lax` here has a rule for what it does with a varying axis. Any other
raises when it meets one, and the stage is then traced again with that size fixed.
"""
