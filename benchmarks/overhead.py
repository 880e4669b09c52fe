"""What hpckit itself costs on the mini cluster, beside bare sbatch, submitit and Snakemake; then short_tasks.py.

    python benchmarks/overhead.py

Every tool runs empty tasks that each leave a file, and is timed from a fresh process until it knows they are done.

Targets: a chain of three within 2x of sbatch; a chain of five with --together 1.5x as fast as sbatch; 1,000 warm calls
at 0.8 of submitit's speed; 10,000 within 12x of 1,000; `status` of a small run in a third of the time of
`import distributed`; `status --json` of 10,000 tasks in 2 s and 200 MiB.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from benchmarks import short_tasks
from benchmarks.short_tasks import timed

CLUSTER = Path(__file__).resolve().parent.parent / "slurm/cluster"
PEERS = "/shared/.peers"
ROUNDS = 5
#: submitit polls once a second, so its times fall into two heaps.
SWEEP_ROUNDS = 11
SWEPT, WORKERS = 1000, 4

FILES = {
    "chain.yaml": """
steps:
  a: {run: touch done/a}
  b: {run: touch done/b, after: a}
  c: {run: touch done/c, after: b}
""",
    "chain.sh": """
a=$(sbatch --parsable -o /dev/null --wrap 'touch done/a')
b=$(sbatch --parsable -o /dev/null -d afterok:$a --wrap 'touch done/b')
sbatch -o /dev/null -d afterok:$b --wrap 'touch done/c'
until [ -e done/c ]; do sleep 0.05; done
""",
    "Snakefile": """
rule c:
    input: "done/b"
    output: "done/c"
    shell: "touch {output}"
rule b:
    input: "done/a"
    output: "done/b"
    shell: "touch {output}"
rule a:
    output: "done/a"
    shell: "touch {output}"
""",
    "five.yaml": """
steps:
  a: {run: touch done/a}
  b: {run: touch done/b, after: a}
  c: {run: touch done/c, after: b}
  d: {run: touch done/d, after: c}
  e: {run: touch done/e, after: d}
""",
    "five.sh": """
job=$(sbatch --parsable -o /dev/null --wrap 'touch done/a')
for step in b c d e; do
    job=$(sbatch --parsable -o /dev/null -d afterok:$job --wrap "touch done/$step")
done
until [ -e done/e ]; do sleep 0.05; done
""",
    "five.smk": """
for step, before in zip("edcba", ["done/d", "done/c", "done/b", "done/a", []]):
    rule:
        name: step
        input: before
        output: f"done/{step}"
        group: "together"
        shell: "touch {output}"
""",
    "work.py": "def empty(i):\n    open(f'done/{i}', 'x').close()\ndef batch(some):\n    return [*map(empty, some)]\n",
    "sweep.yaml": """
params: {n: 1, cpus: 1}
steps:
  a:
    sweep: {i: {range: "{{ n }}"}}
    call: work:empty
    args: {i: "{{ i }}"}
    warm: true
    resources: {cpus: "{{ cpus }}"}
""",
    "with_submitit.py": f"""
import submitit, work
executor = submitit.SlurmExecutor("logs")
executor.update_parameters(time=5)
for job in executor.map_array(work.batch, [range(first, {SWEPT}, {WORKERS}) for first in range({WORKERS})]):
    job.result()
""",
}
SNAKEMAKE = (
    f"{PEERS}/bin/snakemake --executor slurm --jobs 4 --latency-wait 5 --seconds-between-status-checks 1"
    " --slurm-init-seconds-before-status-checks 1 --default-resources slurm_partition=gpu slurm_account=science"
)


def trial(command: str, tasks: int) -> float:
    """Run a tool in a new folder, on an idle cluster, and check that it did all the work."""
    os.chdir(tempfile.mkdtemp(dir="/shared/.bench"))
    os.mkdir("done")
    for name, text in FILES.items():
        Path(name).write_text(text)
    while subprocess.run(["squeue", "-h"], capture_output=True, check=True).stdout:
        time.sleep(0.2)
    seconds = timed(command)[0]
    assert len(os.listdir("done")) == tasks, command
    print(f"{seconds:7.2f} s  {command[:70]}", file=sys.stderr)
    return seconds


def measure() -> None:
    """Runs on the login node."""
    chains = [(trial("sh chain.sh", 3), trial("hpckit submit chain.yaml --wait", 3)) for _ in range(ROUNDS)]
    bare, chain = map(statistics.median, zip(*chains, strict=True))
    together_command = "hpckit submit five.yaml --together --wait"
    fives = [(trial("sh five.sh", 5), trial(together_command, 5)) for _ in range(ROUNDS)]
    five_jobs, together = map(statistics.median, zip(*fives, strict=True))
    starts = [(timed("python -c 'import distributed'")[0], timed("hpckit status")[0]) for _ in range(2 * ROUNDS)]
    importing, status = map(statistics.median, zip(*starts, strict=True))
    grouped = trial(f"{SNAKEMAKE} --snakefile five.smk", 5)
    snakemake = trial(SNAKEMAKE, 3)
    # A task that takes a node's CPUs leaves room for one worker on each, as submitit has.
    cpus = subprocess.check_output(["sinfo", "-h", "-p", "gpu", "-o", "%c"], text=True).strip()
    sweep = f"hpckit submit sweep.yaml --wait -p cpus={cpus} -p n="
    batched = f"{PEERS}/bin/python with_submitit.py"
    sweeps = [(trial(batched, SWEPT), trial(f"{sweep}{SWEPT}", SWEPT)) for _ in range(SWEEP_ROUNDS)]
    submitit, thousand = map(statistics.median, zip(*sweeps, strict=True))
    large = trial(f"{sweep}10000", 10000)
    large_status, memory = max(timed("hpckit status"), timed("hpckit status --json"))
    print(f"chain of three: sbatch {bare:.2f} s, hpckit {chain:.2f} s, Snakemake {snakemake:.1f} s")
    print(f"chain of five: sbatch {five_jobs:.2f} s, --together {together:.2f} s, Snakemake's group {grouped:.1f} s")
    print(f"1,000 calls: submitit {submitit:.2f} s, hpckit {thousand:.2f} s; hpckit, 10,000: {large:.1f} s")
    print(f"status: {status:.3f} s, import distributed: {importing:.3f} s")
    print(f"status of 10,000 tasks: {large_status:.2f} s, {memory:.0f} MiB")
    ratios = {
        "chain_vs_sbatch": bare / chain,
        "chain_vs_snakemake": snakemake / chain,
        "together_vs_sbatch": five_jobs / together,
        "together_vs_snakemake": grouped / together,
        "sweep_vs_submitit": submitit / thousand,
        "rate_at_10000_vs_1000": 10 * thousand / large,
        "status_vs_import_distributed": importing / status,
    }
    print(json.dumps({name: round(ratio, 2) for name, ratio in ratios.items()}))


def install_peers() -> None:
    """The cluster's own network reaches nothing, so a container on the host's network fills its shared volume."""
    if not subprocess.run([CLUSTER, "exec", "test", "-e", f"{PEERS}/bin/snakemake"], check=False).returncode:
        return
    host = subprocess.run([CLUSTER.with_name("engine"), "find"], capture_output=True, text=True, check=True).stdout
    docker = ["docker", *(["--host", host.strip()] if host.strip() else [])]
    image = subprocess.check_output([*docker, "inspect", "--format", "{{.Config.Image}}", "hpckit-login"], text=True)
    trusted = Path(os.environ.get("SSL_CERT_FILE", "/etc/ssl/certs/ca-certificates.crt"))
    script = (
        f"cat - /etc/ssl/certs/ca-certificates.crt > /tmp/ca && python3 -m venv {PEERS} &&"
        f" PIP_CERT=/tmp/ca {PEERS}/bin/pip install -q submitit snakemake snakemake-executor-plugin-slurm"
    )
    command = [*docker, "run", "--rm", "-i", "--network=host", "--volumes-from=hpckit-login", image.strip()]
    subprocess.run([*command, "sh", "-c", script], input=trusted.read_bytes() if trusted.exists() else b"", check=True)


if __name__ == "__main__":
    if sys.argv[1:] == ["--inside"]:
        measure()
    else:
        subprocess.run([CLUSTER, "up"], check=True)
        install_peers()
        inside = "rm -rf .bench && mkdir .bench && python /opt/hpckit/benchmarks/overhead.py --inside"
        output = subprocess.check_output([CLUSTER, "exec", "sh", "-c", inside], stdin=subprocess.DEVNULL, text=True)
        *lines, last = output.splitlines()
        print("\n".join(lines))
        print(json.dumps(json.loads(last) | short_tasks.measure()))
