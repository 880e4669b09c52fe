"""The time and memory of planning 200,000 tasks from a product of axes, beside those of 2,000.

    python benchmarks/planning.py

Each plan is a fresh process on the mini cluster's login node, so it includes Slurm's trial of the jobs.

Target: at most 3x the time and the memory of 2,000 tasks.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CLUSTER = Path(__file__).resolve().parent.parent / "slurm/cluster"
ROUNDS = 7
SMALL, LARGE = 2_000, 200_000
#: With 5 methods and 10 temperatures, each system is 50 tasks for each replica.
SYSTEMS = 40

WORKFLOW = """
params: {replicas: 1}
steps:
  simulate:
    sweep:
      system: {glob: "systems/*.gro"}
      method: [a, b, c, d, e]
      T: {range: [250, 350, 10]}
      replica: {range: "{{ replicas }}"}
    run: echo {{ system }} {{ method }} {{ T }} {{ replica }} > {{ outputs.energy }}
    outputs: {energy: energy.txt}
    resources: {time: TIME}
"""


def plan(file: str, tasks: int) -> tuple[float, float]:
    """Seconds, and the peak memory in MiB."""
    command = ["hpckit", "plan", file, "-p", f"replicas={tasks // (50 * SYSTEMS)}"]
    with tempfile.TemporaryFile() as log:
        began = time.perf_counter()
        child = subprocess.Popen(command, stdout=log)
        _, child.returncode, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - began
        log.seek(0)
        assert f"{tasks:,} to run (new)" in log.read().decode()
    return seconds, usage.ru_maxrss / 1024


def measure() -> None:
    """Runs on the login node."""
    Path("systems").mkdir()
    for number in range(SYSTEMS):
        Path(f"systems/{number}.gro").write_text(f"system {number}")
    ratios = {}
    for kind, limit in (("packed", "1m"), ("arrays", "20m")):
        Path(f"{kind}.yaml").write_text(WORKFLOW.replace("TIME", limit))
        rounds = [(*plan(f"{kind}.yaml", SMALL), *plan(f"{kind}.yaml", LARGE)) for _ in range(ROUNDS)]
        small_time, small_memory, large_time, large_memory = map(statistics.median, zip(*rounds, strict=True))
        print(f"{kind}: {SMALL:,} tasks {small_time:.2f} s, {small_memory:.0f} MiB;", end=" ")
        print(f"{LARGE:,} tasks {large_time:.2f} s, {large_memory:.0f} MiB")
        ratios[f"{kind}_time_of_2000_vs_200000"] = round(small_time / large_time, 2)
        ratios[f"{kind}_memory_of_2000_vs_200000"] = round(small_memory / large_memory, 2)
    print(json.dumps(ratios))


if __name__ == "__main__":
    if sys.argv[1:] == ["--inside"]:
        with tempfile.TemporaryDirectory(dir="/shared") as folder:
            os.chdir(folder)
            measure()
    else:
        subprocess.run([CLUSTER, "up"], check=True)
        inside = [str(CLUSTER), "exec", "python", "/opt/hpckit/benchmarks/planning.py", "--inside"]
        sys.exit(subprocess.run(inside, stdin=subprocess.DEVNULL, check=False).returncode)
