"""Short tasks on this machine, beside Parsl, Dask, HyperQueue and xargs; and a run of a million calls.

    python benchmarks/short_tasks.py

`benchmarks/overhead.py` runs it too. Every tool has a worker for each CPU, and is timed from a fresh process until it
has checked the results. The peers open ports, so all run in a network namespace that has only a loopback interface.

Targets: warm calls 5x as fast as Parsl and as Dask; commands 1.3x as fast as HyperQueue, and at 0.7 of xargs's speed.
"""

import fcntl
import json
import os
import socket
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PEERS = Path(__file__).resolve().parent / ".peers/short_tasks"
WORKERS = len(os.sched_getaffinity(0))
CALLS, COMMANDS, MILLION = 20_000, 5_000, 1_000_000
ROUNDS = 3
#: The system calls that a parallel filesystem's metadata server would have to answer.
METADATA = "%file,%stat,%fstat,getdents64,fsync,ftruncate"
_SIOCSIFFLAGS, _UP_AND_LOOPBACK = 0x8914, 0x49

CHECK = f"assert list(squares) == [i * i for i in range({CALLS})]"
FILES = {
    "work.py": "def square(i):\n    return i * i\n",
    "calls.yaml": """
params: {n: 1}
steps: {a: {sweep: {i: {range: "{{ n }}"}}, call: "work:square", args: {i: "{{ i }}"}, warm: true}}
""",
    "commands.yaml": f"steps: {{a: {{sweep: {{i: {{range: {COMMANDS}}}}}, run: 'echo {{{{ i }}}} >> done'}}}}",
    "with_hpckit.py": f"""
import hpckit
squares = (row["value"] for row in hpckit.submit("calls.yaml", {{"n": {CALLS}}}, local=True).values())
{CHECK}
""",
    "with_parsl.py": f"""
import parsl, work
from parsl.providers import LocalProvider
executor = parsl.HighThroughputExecutor(
    address="127.0.0.1", max_workers_per_node={WORKERS}, prefetch_capacity=100, provider=LocalProvider()
)
with parsl.load(parsl.Config([executor], usage_tracking=0, initialize_logging=False)):
    square = parsl.python_app(work.square)
    squares = [future.result() for future in [square(i) for i in range({CALLS})]]
{CHECK}
""",
    "with_dask.py": f"""
import distributed, work
if __name__ == "__main__":
    with distributed.Client(n_workers={WORKERS}, threads_per_worker=1, dashboard_address=None) as client:
        squares = client.gather(client.map(work.square, range({CALLS})))
    {CHECK}
""",
    "with_hyperqueue.py": f"""
from hyperqueue import Job
from hyperqueue.cluster import LocalCluster, WorkerConfig
with LocalCluster(worker_config=WorkerConfig(cores={WORKERS})) as cluster:
    client, job = cluster.client(), Job()
    for i in range({COMMANDS}):
        job.program(["bash", "-c", f"echo {{i}} >> done"], stdout=None, stderr=None)
    client.wait_for_jobs([client.submit(job)])
""",
}
TOOLS = {
    "calls: hpckit": f"{sys.executable} with_hpckit.py",
    "calls: parsl": f"PATH={PEERS}/bin:$PATH PYTHONPATH=$PWD python with_parsl.py",
    "calls: dask": f"{PEERS}/bin/python with_dask.py",
    "commands: hpckit": "hpckit submit commands.yaml --local",
    "commands: hyperqueue": f"{PEERS}/bin/python with_hyperqueue.py",
    "commands: xargs": f"seq 0 {COMMANDS - 1} | xargs -P {WORKERS} -I % bash -c 'echo % >> done'",
}
READERS = (
    "hpckit status {} --json",
    "hpckit report {} --html report.html",
    "hpckit metrics {}",
    "hpckit show {} a --task 500000",
    "hpckit logs {}",
    "hpckit results {} --csv",
    "hpckit results {} --json",
    "hpckit results {} --sort -value",
    "python -c 'import hpckit; hpckit.open_run(\"{}\").values()'",
)


def timed(command: str) -> tuple[float, float]:
    """Seconds, and the peak memory of its largest process in MiB."""
    with tempfile.TemporaryFile() as log:
        began = time.perf_counter()
        child = subprocess.Popen(["sh", "-c", command], stdout=log, stderr=log)
        _, status, usage = os.wait4(child.pid, 0)
        seconds, child.returncode = time.perf_counter() - began, status
        log.seek(0)
        assert status == 0, log.read().decode()[-3000:]
    return seconds, usage.ru_maxrss / 1024


def enter_new_folder(root: str) -> None:
    os.chdir(tempfile.mkdtemp(dir=root))
    for name, text in FILES.items():
        Path(name).write_text(text)


def compare(root: str) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in TOOLS}
    for _ in range(ROUNDS):
        for name, command in TOOLS.items():
            enter_new_folder(root)
            times[name].append(timed(command)[0])
            if name.startswith("commands"):
                assert sorted(map(int, Path("done").read_text().split())) == list(range(COMMANDS)), name
    median = {name: statistics.median(own) for name, own in times.items()}
    print("; ".join(f"{name} {seconds:.2f} s" for name, seconds in median.items()))
    peers = (name.split(": ") for name in TOOLS if "hpckit" not in name)
    return {f"{work}_vs_{peer}": median[f"{work}: {peer}"] / median[f"{work}: hpckit"] for work, peer in peers}


def run_a_million(root: str) -> dict[str, float]:
    enter_new_folder(root)
    submit = "hpckit submit calls.yaml --local --label {0} -p n={0}".format
    timed(submit(1000))
    seconds, memory = timed(submit(MILLION))
    files = sum(len(names) + len(folders) for _, folders, names in os.walk(f".hpckit/calls.{MILLION}"))
    print(f"a million calls: {seconds:.0f} s, {memory:.0f} MiB, {files} files and folders")
    ratios = {}
    for name, command in (("status", "hpckit status {}".format), ("idle_submit", submit)):
        pairs = [(timed(command(1000))[0], timed(command(MILLION))[0]) for _ in range(7)]
        small, large = map(statistics.median, zip(*pairs, strict=True))
        print(f"{name}: {small:.2f} s for 1,000 tasks, {large:.2f} s for a million")
        ratios[f"{name}_of_1000_vs_a_million"] = small / large
    for reader in READERS:
        seconds, memory = timed(reader.format(MILLION))
        print(f"{reader.format(MILLION)}: {seconds:.1f} s, {memory:.0f} MiB")
    timed(f"strace -f -qq --seccomp-bpf -e trace={METADATA} -o calls.txt {submit(200_000)}")
    calls = sum("resumed>" not in line and "/proc/" not in line for line in Path("calls.txt").read_text().splitlines())
    print(f"metadata calls for each of 200,000 tasks, Python's start included: {calls / 200_000:.3f}")
    return ratios


def measure() -> dict[str, float]:
    """From outside the namespace."""
    if not (PEERS / "bin/process_worker_pool.py").exists():
        subprocess.run([sys.executable, "-m", "venv", PEERS], check=True)
        subprocess.run([PEERS / "bin/pip", "install", "-q", "parsl", "hyperqueue", "dask[distributed]"], check=True)
    env = {**os.environ, "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
    inside = ["unshare", "--map-root-user", "--net", sys.executable, __file__, "--inside"]
    *lines, last = subprocess.run(inside, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    print("\n".join(lines))
    return dict(json.loads(last))


if __name__ == "__main__":
    if sys.argv[1:] == ["--inside"]:
        fcntl.ioctl(socket.socket(), _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _UP_AND_LOOPBACK))
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps({name: round(own, 2) for name, own in (compare(folder) | run_a_million(folder)).items()}))
    else:
        print(json.dumps(measure()))
