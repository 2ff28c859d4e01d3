"""The passes that a program needs in order to run correctly."""
