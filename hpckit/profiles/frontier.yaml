# Frontier, at OLCF. NOT TRIED on that machine: check it with `hpckit doctor`.
# Source: OLCF's Frontier user guide, as of July 2026. Add your account, and a run_root on Orion.
version: 1
partitions: [batch]
max_jobs: 100              # in any state
limits:
  batch: {max_time: {1: 2h, 92: 6h, 184: 12h}}   # from so many nodes on
whole_nodes: true
memory_flag: none
cores_per_node: 56         # 8 of the 64 are kept for the system
threads_per_core: 1
gpu_memory: {mi250x: 64G}  # each of a node's eight GCDs counts as a GPU
interface: hsn*
poll_interval: 2m
