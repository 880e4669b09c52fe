"""Watches a task's ranks and services: finds the first failure, notices a stall, and starts the ranks again.

Each rank and each service runs under an *agent*, which owns its processes and its output. The task's first process is
their *monitor*. Its orders reach the agents on their standard input, and their reports come back on their standard
error. srun carries both, so nothing waits for a shared filesystem, and no clock of another node is compared.
"""
