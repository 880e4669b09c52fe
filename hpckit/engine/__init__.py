"""Advance, the one function that moves a run on, and the `Run` handle."""
