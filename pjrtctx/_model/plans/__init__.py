"""Runs a model as a plan of steps, whose programs each serve a range of sizes."""
