"""How fast a Dask cluster starts on the mini cluster, what it holds in memory, and how fast it runs tasks.

    python benchmarks/cluster.py

The start is timed from a fresh Python process until 8 workers on 4 nodes answer, with TLS on for both tools. Memory is
the proportional set size of all the user's processes on a node, just after that; hpckit's first node also holds its
scheduler, which dask-jobqueue keeps on the login node. Throughput is set against plain `distributed` with TLS, started
by srun in the same shape. Both peers are dependencies of hpckit, so nothing is installed.

Targets: 0.75 of dask-jobqueue's time to start, with less memory; a rate within 10 % of plain `distributed`.
"""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

CLUSTER = Path(__file__).resolve().parent.parent / "slurm/cluster"
ROUNDS = 5
TASKS = 3000

STARTS = {
    "hpckit": "import hpckit; cluster = hpckit.Cluster(gpus=8, time='10m'); client = cluster.get_client()",
    "dask-jobqueue": """
import ssl, hpckit.cluster.tls
from dask_jobqueue import SLURMCluster
ssl.SSLContext.sslsocket_class = hpckit.cluster.tls.Socket  # without it, its scheduler loses workers on Python 3.13.5
cluster = SLURMCluster(cores=2, processes=2, memory="7GiB", walltime="10", job_extra_directives=["--gpus-per-node=2"],
                       security=True, shared_temp_directory=".", log_directory="logs")
cluster.scale(8)
client = cluster.get_client()
""",
    "distributed": """
import contextlib, os, pathlib, subprocess, tempfile, distributed
from hpckit.cluster import processes, tls
keys = pathlib.Path(tempfile.mkdtemp(dir="."))
tls.write_keys(keys)
certificate, key = keys / tls.CERTIFICATE_FILE, keys / tls.KEY_FILE
flags = f"--tls-ca-file {certificate} --tls-cert {certificate} --tls-key {key} --scheduler-file {keys}/s --no-dashboard"
script = f"dask scheduler {flags} & srun -n8 dask worker {flags} --nthreads 1 --no-nanny --protocol tls"
subprocess.run(["sbatch", "-Q", "-N4", "--ntasks-per-node=2", "--gpus-per-node=2", "--wrap", script], check=True)
client = distributed.Client(scheduler_file=f"{keys}/s", security=processes.security(keys))
""",
}
MEASURE = f"""
import json, os, socket, time
while len(client.nthreads()) < 8:
    time.sleep(0.02)
assert len(set(client.run(socket.gethostname).values())) == 4 and client.scheduler.address.startswith("tls")
answered = time.time()

def held():
    import psutil
    own = [process for process in psutil.process_iter(["uids"]) if process.info["uids"].real == os.getuid()]
    return socket.gethostname(), sum(process.memory_full_info().pss for process in own)

memory = dict(client.run(held).values())
rates = []
for _ in range(3):
    began = time.perf_counter()
    assert sum(client.gather(client.map(abs, range({TASKS}), pure=False))) == sum(range({TASKS}))
    rates.append({TASKS} / (time.perf_counter() - began))
print(json.dumps([answered, sum(memory.values()) / 4 / 2**20, max(rates)]), flush=True)
os._exit(0)
"""


def trial(tool: str) -> tuple[float, float, float]:
    """Seconds to start, MiB on a node, and tasks a second."""
    while subprocess.run(["squeue", "-h"], capture_output=True, check=True).stdout:
        subprocess.run(["scancel", "--me"], check=True)
        time.sleep(0.5)
    began = time.time()
    done = subprocess.run([sys.executable, "-c", STARTS[tool] + MEASURE], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    answered, memory, rate = json.loads(done.stdout.splitlines()[-1])
    print(f"{tool}: {answered - began:.2f} s, {memory:.0f} MiB a node, {rate:,.0f} tasks/s", file=sys.stderr)
    return answered - began, memory, rate


def measure() -> None:
    rounds = [{tool: trial(tool) for tool in STARTS} for _ in range(ROUNDS)]
    subprocess.run(["scancel", "--me"], check=True)
    medians = {tool: [statistics.median(own[tool][i] for own in rounds) for i in range(3)] for tool in STARTS}
    for tool, (seconds, memory, rate) in medians.items():
        print(f"{tool}: starts in {seconds:.2f} s, holds {memory:.0f} MiB a node, runs {rate:,.0f} tasks/s")
    ours, jobqueue, plain = medians.values()
    ratios = {
        "start_vs_jobqueue": jobqueue[0] / ours[0],
        "memory_vs_jobqueue": jobqueue[1] / ours[1],
        "throughput_vs_distributed": ours[2] / plain[2],
    }
    print(json.dumps({name: round(ratio, 2) for name, ratio in ratios.items()}))


if __name__ == "__main__":
    if sys.argv[1:] == ["--inside"]:
        measure()
    else:
        subprocess.run([CLUSTER, "up"], check=True)
        inside = "mkdir -p .bench && cd .bench && python -P /opt/hpckit/benchmarks/cluster.py --inside"
        sys.exit(
            subprocess.run([CLUSTER, "exec", "sh", "-c", inside], stdin=subprocess.DEVNULL, check=False).returncode
        )
