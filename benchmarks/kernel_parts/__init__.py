"""The parts of kernels.py. `peer_*` run in the peers' own Python, and know nothing of hpckit."""
