# Frontier, at OLCF. NOT TRIED on that machine: check it with `hpckit doctor`.
# From OLCF's Frontier user guide. Add your account, and a run_root on Orion.
version: 1
partitions: [batch]
max_jobs: 100              # in any state
memory_flag: none          # a job has whole nodes
gpu_memory: {mi250x: 64G}  # each of a node's eight GCDs counts as a GPU
interface: hsn*
poll_interval: 2m
