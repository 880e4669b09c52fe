"""Plays the stream of jobs to a controller, with the measured ones submitted in one way: busy.py WAY SEED JOBS.

No job really runs. Each holds its nodes for its duration, and is then cancelled. hpckit's helper jobs wait for their
turn like any other, and their scripts are run here when Slurm has started them.
"""

from __future__ import annotations

import json
import sys
from collections import Counter, deque
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from benchmarks.placement_parts.controller import STEP, Controller, Listed
from benchmarks.placement_parts.machine import network, switches_of_nodes
from benchmarks.placement_parts.stream import HOUR, WARM_UP, Arrival, arrivals
from hpckit.placement import hostlist
from hpckit.records import files
from hpckit.records.batch import Pool

USER = "researcher"
SWITCHES_WAIT = "01:00:00"
WORKFLOW = """
params: {nodes: 1, time: 1h, placement: compact}
steps:
  job:
    run: "true"
    launch: ranks
    resources: {nodes: "{{ nodes }}", exclusive: true, time: "{{ time }}", placement: "{{ placement }}"}
"""
PROFILE = "version: 1\nname: replay\npartitions: [gpu]\nservice_partition: service\n"


@dataclass
class Submitted:
    arrival: Arrival
    #: The controller's times of the last pass before its submission, and of the pass that started it.
    time: int
    start: int | None = None


class Replay:
    def __init__(self, way: str, seed: int, jobs: int) -> None:
        self.way = way
        self.switches = switches_of_nodes(network(Path("/tmp/topology").read_text()))
        self.nodes = hostlist.expand(Path("/tmp/sinfo").read_text().split()[5])
        self.coming = deque(arrivals(seed, len(self.nodes), jobs))
        self.unstarted = jobs
        self.jobs: dict[str, Submitted] = {}
        #: The run of each of hpckit's jobs.
        self.runs: dict[str, str] = {}
        self.dismissed: set[str] = set()
        self.helpers_run = 0
        #: Busy nodes and waiting jobs at each step after the warm-up.
        self.samples: list[tuple[int, int]] = []
        Path("flow.yaml").write_text(WORKFLOW)
        self.controller = Controller()
        Path("/etc/hpckit/site.yaml").write_text(PROFILE)

    def play(self) -> None:
        controller = self.controller
        queue: list[Listed] = []
        while self.unstarted:
            if not self.coming and all(job.start is None for job in self.jobs.values()):
                raise RuntimeError(f"{self.unstarted} jobs never started under {self.way}")
            controller.approach_next_step()
            # Users see a machine whose free nodes the schedulers have dealt with, as they nearly always do.
            self._run_helpers(queue)
            self._submit_arrivals()
            self._end_jobs()
            controller.step()
            queue = controller.queue()
            self._note_starts(queue)
            if controller.now > WARM_UP:
                busy = sum(job.arrival.nodes for job in self.jobs.values() if job.start is not None)
                self.samples.append((busy, sum(job.start is None for job in self.jobs.values())))
            if controller.now % (8 * HOUR) == 0:
                print(f"{self.way}: hour {controller.now // HOUR}, {self.unstarted} jobs to go", file=sys.stderr)
        busy_nodes, waiting = zip(*self.samples, strict=True)
        machine = {
            "busy": sum(busy_nodes) / len(busy_nodes) / len(self.nodes),
            "waiting": sum(waiting) / len(waiting),
            "has_queue": sum(map(bool, waiting)) / len(waiting),
            "helpers": self.helpers_run,
        }
        print(json.dumps(machine))

    def _run_helpers(self, queue: list[Listed]) -> None:
        for job in queue:
            if job.partition == "service" and job.nodes and job.id not in self.dismissed:
                script = self.controller.run(USER, "scontrol", "write", "batch_script", job.id, "-")
                self.controller.run(USER, "env", f"SLURM_JOB_ID={job.id}", "bash", "-c", script)
                self.controller.run(USER, "scancel", job.id)
                self.helpers_run += 1

    def _submit_arrivals(self) -> None:
        due = []
        while self.coming and self.coming[0].time < self.controller.now + STEP:
            due.append(self.coming.popleft())
        for arrival in sorted(due, key=lambda own: not own.is_measured):
            self.jobs[self._submit(arrival)] = Submitted(arrival, self.controller.now)

    def _submit(self, arrival: Arrival) -> str:
        minutes = -(-arrival.limit // 60)
        flags = [f"--nodes={arrival.nodes}", "--exclusive", f"--time={minutes}"]
        if not arrival.is_measured:
            return self.controller.submit("stranger", *flags)
        if self.way == "sbatch":
            return self.controller.submit(USER, *flags)
        if self.way == "switches":
            return self.controller.submit(USER, *flags, f"--switches={self._fewest_leaves(arrival)}@{SWITCHES_WAIT}")
        params = (f"-pnodes={arrival.nodes}", f"-ptime={minutes}m", f"-pplacement={self.way}")
        label = f"--label=job-{len(self.coming)}-{len(self.jobs)}"
        status = json.loads(self.controller.run(USER, "hpckit", "submit", "flow.yaml", "--json", label, *params))
        job = str(status["steps"]["job"]["tasks"][0]["job"])
        self.runs[job] = status["run"]
        return job

    def _dismiss_helper(self, job: str) -> None:
        """As hpckit's job does when it starts."""
        for record in Path(".hpckit", self.runs[job]).rglob("pool.json"):
            helper = files.read_existing(record, Pool).helper
            if helper:
                self.controller.run(USER, "scancel", helper)
                self.dismissed.add(helper)

    def _fewest_leaves(self, arrival: Arrival) -> int:
        sizes = sorted(Counter(self.switches[-1][node] for node in self.nodes).values(), reverse=True)
        return next(count for count, held in enumerate(accumulate(sizes), 1) if held >= arrival.nodes)

    def _end_jobs(self) -> None:
        ended = [
            number
            for number, job in self.jobs.items()
            if job.start is not None and job.start + job.arrival.duration <= self.controller.now + STEP
        ]
        if ended:
            self.controller.run("root", "scancel", *ended)
        for number in ended:
            del self.jobs[number]

    def _note_starts(self, queue: list[Listed]) -> None:
        for listed in queue:
            job = self.jobs.get(listed.id)
            if job is None or job.start is not None or not listed.nodes:
                continue
            job.start = self.controller.now
            if listed.id in self.runs:
                self._dismiss_helper(listed.id)
            if job.arrival.is_measured:
                nodes = hostlist.expand(listed.nodes)
                assert len(nodes) == job.arrival.nodes
                spans = [len({level[node] for node in nodes}) for level in self.switches]
                result = {"arrival": job.arrival.time, "size": len(nodes), "spans": spans, "wait": job.start - job.time}
                print(json.dumps(result), flush=True)
                self.unstarted -= 1


if __name__ == "__main__":
    Replay(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])).play()
