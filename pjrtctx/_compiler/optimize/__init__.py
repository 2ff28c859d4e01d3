"""The passes that only make a program faster."""
