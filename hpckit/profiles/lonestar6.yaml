# Lonestar6, at TACC. NOT TRIED on that machine: check it with `hpckit doctor`.
# From TACC's Lonestar6 guide and its rules of conduct. Add your account, and run_root: $SCRATCH/hpckit.
version: 1
partitions: [gpu-a100]
gpu_flag: none             # --gres and --mem are refused, since a job has whole nodes
memory_flag: none
gpus_per_node: 3           # so Slurm does not tell
submit_from_nodes: false
poll_interval: 3m
schedule_via: cron
