# Leonardo's Booster, at CINECA. NOT TRIED on that machine: check it with `hpckit doctor`.
# Source: an undated copy of docs.hpc.cineca.it (Leonardo), read in December 2026.
# Add your account, and run_root: $CINECA_SCRATCH/hpckit.
version: 1
partitions: [boost_usr_prod]
service_partition: lrd_all_serial
gpu_flag: gres
gpu_memory: {a100: 64G}    # a custom model
poll_interval: 1m
