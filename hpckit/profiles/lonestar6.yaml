# Lonestar6, at TACC. NOT TRIED on that machine: check it with `hpckit doctor`.
# Source: TACC's Lonestar6 guide and rules of conduct, as of August 2026. Add your account, and run_root: $SCRATCH/hpckit.
version: 1
partitions: [gpu-a100]
limits:
  gpu-a100: {max_jobs: 32, max_time: 48h}
gpu_flag: none             # --gres and --mem are refused, since a job has whole nodes
memory_flag: none
gpus_per_node: 3           # so Slurm does not tell
submit_from_nodes: false
poll_interval: 3m
schedule_via: cron
