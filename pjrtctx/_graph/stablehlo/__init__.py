"""Gives ranges to a StableHLO module that has symbolic sizes. Only a helper imports this.

The module is rewritten in place, so whatever touches no varying axis stays as it is. An operation
that does touch one has a rule, which makes it again on padded arrays. What must be done about the
padding is left to the functions of `traced`, which ONNX's operators use too.
"""
