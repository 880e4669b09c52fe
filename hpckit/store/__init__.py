"""Zarr stores: their layout, writing, staging and verifying. Nothing here knows of Slurm."""
