"""Slurm, through its own commands: a script writer, pure parsers, and one client that does the I/O."""
