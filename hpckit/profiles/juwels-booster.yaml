# JUWELS Booster, at JSC. NOT TRIED on that machine, whose nodes run psslurm in place of slurmd: check it with
# `hpckit doctor`. From JSC's pages on its batch system and the Booster. Add your account, and run_root: $SCRATCH/hpckit.
version: 1
partitions: [booster]
gpu_flag: gres
memory_flag: none          # a job has whole nodes
gpu_memory: {a100: 40G}
interface: ib*
poll_interval: 1m
