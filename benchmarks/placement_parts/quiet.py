"""Submits each job twice to a replayed machine with no queue, and prints a line of JSON for each size of job."""

from __future__ import annotations

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks.placement_parts.container import output
from benchmarks.placement_parts.machine import network, switches_of_nodes
from hpckit.placement import hostlist
from hpckit.placement.choose import rank_order, route_of

SIZES = (4, 8, 16, 32, 64, 128, 256, 512)
WORKFLOW = """
params: {nodes: 1}
steps: {job: {run: "true", launch: ranks, resources: {nodes: "{{ nodes }}", gpus_per_node: 4, time: 1h}}}
"""
#: Times a plan in a fresh process, imports included, apart from the time that Slurm's commands take.
TIMED_PLAN = """
import sys, time
began = time.perf_counter()
import hpckit, hpckit.backends.slurm.commands as commands
waits, run = [], commands.run
def timed(*arguments, **keywords):
    start = time.perf_counter()
    try:
        return run(*arguments, **keywords)
    finally:
        waits.append(time.perf_counter() - start)
commands.run = timed
str(hpckit.plan("flow.yaml", {"nodes": sys.argv[1]}))
print(time.perf_counter() - began - sum(waits), len(waits))
"""


def node_states() -> list[str]:
    return sorted(output("sinfo", "-h", "-o", "%T %D").splitlines())


def allocate(at_rest: list[str], *command: str) -> list[str]:
    """The nodes that a submission gets. Afterwards the nodes have the states `at_rest` again."""
    submitted = subprocess.run(command, capture_output=True, text=True, check=False)
    assert not submitted.returncode, submitted.stderr
    deadline = time.monotonic() + 60
    while not (nodes := output("squeue", "-h", "-t", "CF,R", "-o", "%N").strip()):
        assert time.monotonic() < deadline, output("squeue")
        time.sleep(0.1)
    output("scancel", "--me")
    while output("squeue", "-h") or node_states() != at_rest:
        assert time.monotonic() < deadline + 60, (output("squeue"), node_states(), at_rest)
        time.sleep(0.1)
    return hostlist.expand(nodes)


def measure() -> None:
    Path("flow.yaml").write_text(WORKFLOW)
    topology = network(output("scontrol", "show", "topology"))
    rows = (line.split() for line in output("sinfo", "-h", "-o", "%T %N").splitlines())
    free = {node for state, nodes in rows if state.startswith("idle") for node in hostlist.expand(nodes)}
    owners = switches_of_nodes(topology)
    groups = sorted(Counter(owners[0][node] for node in free).values(), reverse=True)
    at_rest = node_states()
    for size in (size for size in SIZES if size <= len(free)):
        seconds, queries = output(sys.executable, "-c", TIMED_PLAN, str(size)).split()
        plain = allocate(at_rest, "sbatch", f"--nodes={size}", "--gpus-per-node=4", "--time=60", "--wrap=true")
        ours = allocate(at_rest, "hpckit", "submit", "flow.yaml", "-p", f"nodes={size}")
        assert len(plain) == len(ours) == size and free.issuperset(plain + ours)
        leaves = [owners[-1][node] for node in rank_order(ours, route_of(topology, ours))]
        result = {
            "size": size,
            "sbatch": [len({owner[node] for node in plain}) for owner in owners],
            "hpckit": [len({owner[node] for node in ours}) for owner in owners],
            "fewest": next(n for n, held in enumerate(itertools.accumulate(groups), 1) if held >= size),
            "leaf_changes": sum(a != b for a, b in itertools.pairwise(leaves)),
            "plan_seconds": float(seconds),
            "queries": int(queries),
        }
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    os.chdir(tempfile.mkdtemp(dir="."))
    measure()
