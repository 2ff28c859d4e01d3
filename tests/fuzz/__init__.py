"""A seeded differential fuzzer: small StableHLO programs, with NumPy as the oracle."""
