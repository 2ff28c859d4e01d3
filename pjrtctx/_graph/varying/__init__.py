"""Sizes that vary while a graph is traced. In the interpreter, every size is a plain int."""
