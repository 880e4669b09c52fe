"""The parts of placement.py. `quiet`, `busy` and `controller` run in a container, beside a real slurmctld."""
