# Perlmutter's GPU nodes, at NERSC. NOT TRIED on that machine: check it with `hpckit doctor`.
# From docs.nersc.gov (jobs, the workflow QOS, resource usage). Add your account, and run_root: $SCRATCH/hpckit.
version: 1
constraint: gpu
qos: regular
drop: [partition]          # the constraint and the QOS choose it
interface: hsn*
poll_interval: 5m
schedule_via: scrontab
scrontab: {qos: cron, constraint: cron}
