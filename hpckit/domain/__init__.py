"""Domain decomposition: a grid that lives on the workers in blocks, with its halos, snapshots and checkpoints."""
