"""Slurm: a script writer, pure parsers, and the clients that do the I/O."""
