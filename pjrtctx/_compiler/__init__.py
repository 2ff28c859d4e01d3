"""StableHLO in, StableHLO out. Nothing here knows a device."""
