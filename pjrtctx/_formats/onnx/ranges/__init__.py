"""Arrays whose sizes vary within a range, so that one program serves many shapes.

`jnp` and `lax` here stand in for JAX's modules of those names, and operators are written with them.
Each of their functions has a rule for what it does with a varying axis. Any other function raises
when it meets one, and the stage is then traced again with that size fixed.
"""
