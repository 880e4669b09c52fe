"""Every path and record of a run directory."""
