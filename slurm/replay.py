"""Starts a controller that holds a captured machine: replay.py TOPOLOGY SINFO. `slurm/cluster replay` runs it.

The nodes are cloud nodes that are never woken, so Slurm allocates them for real although no slurmd
exists. Jobs get their nodes and never run.

REPLAY_HARDWARE and REPLAY_SETTINGS replace those parts of slurm.conf, and REPLAY_PRELOAD names a library for
slurmctld. benchmarks/placement.py uses them to run the controller on a clock of its own.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

from hpckit.model.errors import HpckitError, InputError
from hpckit.model.site import Topology
from hpckit.placement import hostlist
from hpckit.placement.topology import parse_topologies

ETC = Path("/etc/slurm")
FIRST_PORT = 20000
HARDWARE = "CPUs=32 RealMemory=256000 Gres=gpu:4"
CONFIG = """\
ClusterName=replay
SlurmctldHost=replay
SlurmUser=slurm
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmctldPidFile=/run/slurm/slurmctld.pid
SlurmctldLogFile=/var/log/slurm/slurmctld.log
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
GresTypes=gpu
DefMemPerCPU=1024
SlurmdTimeout=0
TreeWidth=65533
# Slurm 22.05 hides sleeping cloud nodes without this.
PrivateData=cloud
"""
SETTINGS = """\
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
ResumeProgram=/bin/true
SuspendProgram=/bin/true
SuspendTime=86400
SuspendTimeout=1
SuspendRate=0
ResumeRate=0
ResumeTimeout=36000
# Slurm favours nodes that it has woken, so it gets no turn to wake any, and each job finds the same machine.
SlurmctldParameters=power_save_min_interval=36000
"""


def read_sinfo(text: str) -> tuple[dict[str, list[str]], set[str]]:
    """Each partition's nodes, the default one first, and the idle nodes."""
    partitions: dict[str, list[str]] = {}
    idle: set[str] = set()
    for number, line in enumerate(text.splitlines(), 1):
        words = line.split()
        if not words or words[0] == "PARTITION" or words[3:4] == ["0"]:
            continue
        if len(words) != 6:
            raise InputError("this is not a row of sinfo's default output", "Capture plain `sinfo`.", f"sinfo:{number}")
        nodes = hostlist.expand(words[5])
        partitions.setdefault(words[0], []).extend(nodes)
        idle.update(nodes if words[4] == "idle" else ())
    ordered = sorted(partitions, key=lambda name: not name.endswith("*"))
    return {name.rstrip("*"): partitions[name] for name in ordered}, idle


def topology_conf(topology: Topology) -> str:
    if topology.kind == "block":
        blocks = (f"BlockName={d.name} Nodes={hostlist.compress(d.nodes)}" for d in topology.domains if not d.level)
        return "\n".join((*blocks, f"BlockSizes={','.join(map(str, topology.block_sizes))}", ""))
    return "".join(
        f"SwitchName={d.name} {'Switches' if d.children else 'Nodes'}={hostlist.compress(d.children or d.nodes)}\n"
        for d in topology.domains
    )


def main(topology_file: str, sinfo_file: str) -> None:
    topology = parse_topologies(Path(topology_file).read_text(), "topology")[0]
    partitions, idle = read_sinfo(Path(sinfo_file).read_text())
    if not partitions or not topology.domains:
        raise InputError("a capture is empty", "Give the output of `scontrol show topology`, then of `sinfo`.")
    listed = [*partitions.values(), *(domain.nodes for domain in topology.domains)]
    nodes = sorted({node for own in listed for node in own}, key=hostlist.natural)
    hardware = f"NodeAddr=127.0.0.1 {os.environ.get('REPLAY_HARDWARE', HARDWARE)} State=CLOUD"
    lines = [CONFIG, os.environ.get("REPLAY_SETTINGS", SETTINGS), f"TopologyPlugin=topology/{topology.kind}"]
    lines += (f"NodeName={node} Port={FIRST_PORT + index} {hardware}" for index, node in enumerate(nodes))
    for index, (name, own) in enumerate(partitions.items()):
        lines.append(f"PartitionName={name} Nodes={hostlist.describe(set(own))} Default={'NO' if index else 'YES'}")
    (ETC / "slurm.conf").write_text("\n".join((*lines, "")))
    (ETC / "topology.conf").write_text(topology_conf(topology))
    (ETC / "gres.conf").unlink()
    preload = f"LD_PRELOAD={os.environ.get('REPLAY_PRELOAD', '')}"
    subprocess.run(["runuser", "-u", "slurm", "--", "env", preload, "slurmctld"], check=True)
    deadline = time.monotonic() + 120
    while subprocess.run(["scontrol", "ping"], capture_output=True, check=False).returncode:
        if time.monotonic() > deadline:
            raise HpckitError("the controller did not start", Path("/var/log/slurm/slurmctld.log").read_text()[-2000:])
        time.sleep(0.2)
    if busy := hostlist.compress(node for node in nodes if node not in idle):
        subprocess.run(["scontrol", "update", f"NodeName={busy}", "State=DRAIN", "Reason=busy"], check=True)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except (HpckitError, ValueError) as error:
        sys.exit(f"slurm/cluster replay: {error}")
