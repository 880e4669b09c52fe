# LUMI, at CSC. NOT TRIED on that machine: check it with `hpckit doctor`.
# Source: the LUMI user guide, as of October 2024. Add your account, and a run_root in your project's /scratch.
version: 1
partitions: [small-g, standard-g, small, standard]  # the small ones bill only what a job holds
service_partition: small
limits:
  small-g: {max_jobs: 210}
  standard-g: {max_jobs: 210}
  small: {max_jobs: 220}
  standard: {max_jobs: 120}
cores_per_node: 56         # on a GPU node, 8 of the 64 are kept for the system
threads_per_core: 1
interface: hsn*
poll_interval: 1m
