"""Cuts a graph into steps, and says what the programs of a step are asked to serve."""
