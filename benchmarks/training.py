"""`launch: torch` beside a hand-written sbatch script with `srun torchrun --max-restarts`, on the mini cluster.

    python benchmarks/training.py

Both run the same script, with DDP on 4 ranks and 2 nodes, in the environment that `make pytorch` installs. It takes its
steps, saves, and has its last rank killed; after the restart it takes as many again. Rank 0 prints a line at each step.

Targets, as ratios to torchrun: 0.9 for the start, 1 for a restart, and 0.98 for the steps a second.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

REPOSITORY = Path(__file__).resolve().parent.parent
CLUSTER = REPOSITORY / "slurm/cluster"
ENVIRONMENT = REPOSITORY / ".pytorch"
ROUNDS = 5
STEPS = 300

FILES = {
    "train.py": f"""
import json, os, signal, time
import torch, torch.distributed as dist

# The nodes share the host's cores, so ranks that are bound to a core of their node would be bound to the same one.
os.sched_setaffinity(0, range(os.cpu_count()))
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.GELU(), torch.nn.Linear(512, 1))
is_restart = os.path.exists("saved.pt")
if is_restart:
    model.load_state_dict(torch.load("saved.pt"))
parallel = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(parallel.parameters(), 0.001)
torch.manual_seed(rank)
samples, times = torch.randn(256, 256), []
for step in range({STEPS}):
    loss = (parallel(samples) - samples[:, :1]).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    times.append(time.time())
    if rank == 0:
        print("step", step, "loss", loss.item(), flush=True)
if rank == 0:
    torch.save(model.state_dict(), "saved.pt")
    with open("second.json" if is_restart else "first.json", "w") as file:
        json.dump({{"times": times, "loss": loss.item()}}, file)
dist.barrier()
if not is_restart:
    if rank == 3:
        with open("died", "w") as file:
            print(time.time(), file=file)
        os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()
dist.destroy_process_group()
""",
    "train.yaml": f"""
steps:
  train:
    run: {ENVIRONMENT}/bin/python train.py
    launch: torch
    resources: {{gpus: 4, cpus: 1, memory: 1G, time: 10m}}
    stall: 30s
    restarts: 1
""",
    # Without TORCH_DISABLE_SHARE_RDZV_TCP_STORE, restarted ranks find the keys of the dead ones in the agent's store.
    "train.sh": f"""#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=1 --gpus-per-node=2 --cpus-per-task=2 --mem=2G --time=10
export OMP_NUM_THREADS=1 TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
srun {ENVIRONMENT}/bin/python -m torch.distributed.run --nnodes 2 --nproc-per-node 2 --max-restarts 1 \\
    --rdzv-backend c10d --rdzv-id $SLURM_JOB_ID --rdzv-endpoint $(hostname):29500 train.py
""",
}
COMMANDS = {"hpckit": ["hpckit", "submit", "train.yaml"], "torchrun": ["sbatch", "train.sh"]}


class Trial(NamedTuple):
    #: Seconds from the submission to the first step, and from the rank's death to the next step.
    start: float
    crash: float
    steps_a_second: float
    loss: float


def trial(tool: str) -> Trial:
    os.chdir(tempfile.mkdtemp(dir="/shared/.bench"))
    for name, text in FILES.items():
        Path(name).write_text(text)
    submitted = time.time()
    subprocess.run(COMMANDS[tool], capture_output=True, check=True)
    while subprocess.run(["squeue", "-h"], capture_output=True, check=True).stdout:
        time.sleep(2)
    first, second = (json.loads(Path(name).read_text()) for name in ("first.json", "second.json"))
    stepping = sum(own["times"][-1] - own["times"][0] for own in (first, second))
    crash = second["times"][0] - float(Path("died").read_text())
    result = Trial(first["times"][0] - submitted, crash, 2 * (STEPS - 1) / stepping, second["loss"])
    print(tool, result, file=sys.stderr)
    return result


def measure() -> None:
    """Runs on the login node."""
    rounds = [[trial(tool) for tool in COMMANDS] for _ in range(ROUNDS)]
    assert len({own.loss for pair in rounds for own in pair}) == 1
    ours, theirs = (Trial(*map(statistics.median, zip(*own, strict=True))) for own in zip(*rounds, strict=True))
    for tool, own in zip(COMMANDS, (ours, theirs), strict=True):
        print(f"{tool}: starts in {own.start:.1f} s, restarts in {own.crash:.1f} s, {own.steps_a_second:.1f} steps/s")
    ratios = {
        "start_vs_torchrun": theirs.start / ours.start,
        "crash_vs_torchrun": theirs.crash / ours.crash,
        "step_vs_torchrun": ours.steps_a_second / theirs.steps_a_second,
    }
    print(json.dumps({name: round(ratio, 2) for name, ratio in ratios.items()}))


if __name__ == "__main__":
    if sys.argv[1:] == ["--inside"]:
        measure()
    else:
        subprocess.run(["make", "--silent", "-C", REPOSITORY, "pytorch"], check=True)
        subprocess.run([CLUSTER, "up"], check=True)
        inside = "mkdir -p .bench && python -P /opt/hpckit/benchmarks/training.py --inside"
        sys.exit(
            subprocess.run([CLUSTER, "exec", "sh", "-c", inside], stdin=subprocess.DEVNULL, check=False).returncode
        )
