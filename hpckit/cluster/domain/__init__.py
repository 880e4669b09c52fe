"""Domain decomposition: a grid that lives on the workers in blocks, with its snapshots and checkpoints."""
