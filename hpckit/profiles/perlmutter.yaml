# Perlmutter's GPU nodes, at NERSC. NOT TRIED on that machine: check it with `hpckit doctor`.
# Source: undated copies of docs.nersc.gov (jobs, the workflow QOS, resource usage), read in December 2026.
# Add your account, and run_root: $SCRATCH/hpckit.
version: 1
constraint: gpu
qos: regular
drop: [partition]          # the constraint and the QOS choose it
whole_nodes: true          # under the QOS regular
service_qos: shared        # so that a helper takes one core of a CPU node
service_constraint: cpu
interface: hsn*
poll_interval: 5m
schedule_via: scrontab
scrontab: {qos: cron, constraint: cron}
