"""Reading checkpoints, matching them to arguments, and keeping them on a device."""
