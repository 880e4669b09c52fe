# JUWELS Booster, at JSC. NOT TRIED on that machine, whose nodes run psslurm in place of slurmd: check it with
# `hpckit doctor`. Source: undated copies of JSC's pages on its batch system and the Booster, read in December 2026.
# Add your account, and run_root: $SCRATCH/hpckit.
version: 1
partitions: [booster]
gpu_flag: gres
whole_nodes: true
memory_flag: none
gpu_memory: {a100: 40G}
interface: ib*
poll_interval: 1m
