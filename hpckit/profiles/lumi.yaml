# LUMI, at CSC. NOT TRIED on that machine: check it with `hpckit doctor`.
# From the LUMI user guide (partitions, storage). Add your account, and a run_root in your project's /scratch.
version: 1
partitions: [small-g, standard-g, small, standard]  # the small ones bill only what a job holds
service_partition: small
max_jobs: 210
interface: hsn*
poll_interval: 1m
