"""A real slurmctld on a clock that moves in steps (clock.c). Each step has one main pass and one of backfill."""

from __future__ import annotations

import mmap
import os
import re
import struct
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

#: Seconds between passes. Slurm's defaults are 60 for the main scheduler and 30 for backfill.
STEP = 120
LIBRARY = "/tmp/clock.so"
CLOCK_FILE = Path("/tmp/clock")
CLIENT_CONFIG = Path("/tmp/client.conf")
DAY = 86_400
#: Later than the files' real times, and such that midnight falls between two steps.
EPOCH = 47_482 * DAY + STEP // 2
#: As slurm.conf(5) advises, backfill looks beyond the longest time limit, more coarsely. `--switches` may wait a day.
SETTINGS = f"""\
SchedulerType=sched/backfill
SchedulerParameters=sched_interval={STEP - 10},batch_sched_delay={STEP},sched_min_interval=0,bf_interval={STEP},\
bf_window=2880,bf_resolution=300,bf_continue,bf_running_job_reserve,max_switch_wait=86400
MinJobAge=300
"""
#: All jobs take whole nodes, and backfill is several times quicker where it has no GPUs and few cores to count.
HARDWARE = "CPUs=1 RealMemory=4096"
#: Partitions of one-node switches: for hpckit's helper jobs, and for a job that waits for ever, since backfill skips
#: its pass when the queue is empty.
SIDE_PARTITIONS = {"service": "service[1-8]", "pacer": "pacer1"}


@dataclass(frozen=True)
class Listed:
    """A job in the queue. One that waits has no nodes."""

    id: str
    partition: str
    nodes: str
    name: str


@dataclass(frozen=True)
class Counts:
    """The passes of each scheduler since a time."""

    since: int
    main: int
    backfill: int


class Controller:
    def __init__(self) -> None:
        CLOCK_FILE.write_bytes(struct.pack("q", EPOCH))
        with CLOCK_FILE.open("r+b") as file:
            self._clock = mmap.mmap(file.fileno(), 0)
        self._origin = EPOCH
        #: Seconds since the start.
        self.now = 0
        with Path("/tmp/topology").open("a") as topology, Path("/tmp/sinfo").open("a") as sinfo:
            for partition, nodes in SIDE_PARTITIONS.items():
                print(f"\nSwitchName={partition} Nodes={nodes}", file=topology)
                print(f"{partition} up infinite 1 idle {nodes}", file=sinfo)
        replay = {"REPLAY_SETTINGS": SETTINGS, "REPLAY_HARDWARE": HARDWARE, "REPLAY_PRELOAD": LIBRARY}
        subprocess.run(["/opt/hpckit/slurm/boot", "replay"], env=os.environ | replay, check=True)
        # Each command would take a quarter of a second to read the lines of thousands of nodes, and needs none.
        lines = Path("/etc/slurm/slurm.conf").read_text().splitlines(keepends=True)
        CLIENT_CONFIG.write_text("".join(line for line in lines if not line.startswith(("Node", "Partition"))))
        for _ in range(2):
            self._pacer = self.submit("stranger", "--partition=pacer", "--exclusive")
        self._synchronise()

    def run(self, user: str, *command: str) -> str:
        env = os.environ | {
            "LD_PRELOAD": LIBRARY,
            "SLURM_CONF": str(CLIENT_CONFIG),
            "USER": user,
            "HOME": f"/home/{user}",
        }
        other = None if user == "root" else user
        result = subprocess.run(command, env=env, user=other, capture_output=True, text=True, check=False)
        if result.returncode:
            raise RuntimeError(f"{' '.join(command)} failed: {result.stderr}")
        return result.stdout

    def submit(self, user: str, *flags: str) -> str:
        return self.run(user, "sbatch", "--parsable", *flags, "--wrap=true").strip()

    def queue(self) -> list[Listed]:
        lines = self.run("root", "squeue", "--noheader", "--format=%i|%P|%N|%j").splitlines()
        return [Listed(*line.split("|")) for line in lines]

    def approach_next_step(self) -> None:
        """Jobs end and arrive just before the passes, so that no node idles for a whole step."""
        self._set(self.now + STEP - 20)
        midnight = (self._origin + self.now + STEP) // DAY * DAY
        if midnight > self._origin + self.now:
            self._await(lambda counts: counts.since >= midnight)  # Slurm counts afresh each day

    def step(self) -> None:
        """Let both schedulers see what has changed."""
        before = self._counts()
        # Backfill skips its pass if nothing has changed.
        self.run("root", "scontrol", "update", f"JobId={self._pacer}", f"Comment={self.now}")
        self.now += STEP
        self._set(self.now - 5)
        self._await(lambda counts: counts.main > before.main)
        self._set(self.now)
        self._await(lambda counts: counts.backfill > before.backfill)

    def _synchronise(self) -> None:
        """Have both schedulers pass at one moment, which is time 0. Their threads may still be starting."""
        self._await(lambda counts: counts.since >= EPOCH)
        before = self._counts()
        self._origin += STEP
        self._set(0)
        try:
            self._await(lambda counts: counts.main > before.main and counts.backfill > before.backfill, 10)
        except TimeoutError:
            if self._origin > EPOCH + 10 * STEP:
                raise
            self._synchronise()

    def _set(self, seconds: int) -> None:
        self._clock[:] = struct.pack("q", self._origin + seconds)

    def _counts(self) -> Counts:
        said = self.run("root", "sdiag")
        since = re.findall(r"Data since .*\((\d+)\)", said)
        return Counts(*map(int, since + re.findall(r"Total cycles: *(\d+)", said)))

    def _await(self, is_done: Callable[[Counts], bool], seconds: float = 600) -> None:
        deadline, pause = time.monotonic() + seconds, 0.01
        while not is_done(self._counts()):
            if time.monotonic() > deadline:
                raise TimeoutError(f"the schedulers made no pass at {self.now} s")
            time.sleep(pause)
            pause = min(1.5 * pause, 0.2)
