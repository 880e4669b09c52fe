"""Where hpckit's jobs land on real networks, beside plain sbatch.

    python benchmarks/placement.py [TOPOLOGY SINFO]... [--plot FILE]

Each pair is a machine's `scontrol show topology` and `sinfo`; with none, a made-up machine is used. A real slurmctld
is loaded with the machine, at its captured occupancy and at seeded ones, and gets each job twice: from sbatch, and
from hpckit. The results are the nodes that it allocates.
"""

import argparse
import itertools
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from hpckit.placement import hostlist
from hpckit.placement.choose import rank_order, route_of
from hpckit.placement.topology import parse_topologies

HERE = Path(__file__).resolve().parent
SIZES = (4, 8, 16, 32, 64, 128, 256, 512)
#: Seeds, and the part of the nodes that each leaves free.
OCCUPANCIES = {1: 0.2, 2: 0.4, 3: 0.7}
WORKFLOW = """
params: {nodes: 1}
steps: {job: {run: "true", launch: ranks, resources: {nodes: "{{ nodes }}", gpus_per_node: 4, time: 1h}}}
"""
#: Times a plan in a fresh process, imports included, apart from the time that Slurm's commands take.
TIMED_PLAN = """
import sys, time
began = time.perf_counter()
import hpckit, hpckit.backends.slurm.client as client
waits, run = [], client._run
def timed(*arguments):
    start = time.perf_counter()
    try:
        return run(*arguments)
    finally:
        waits.append(time.perf_counter() - start)
client._run = timed
str(hpckit.plan("flow.yaml", {"nodes": sys.argv[1]}))
print(time.perf_counter() - began - sum(waits), len(waits))
"""

Result = dict[str, Any]


def output(*command: str) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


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
    """Runs beside the replayed controller, and prints a line for each job size."""
    Path("flow.yaml").write_text(WORKFLOW)
    topology = parse_topologies(output("scontrol", "show", "topology"), "topology")[0]
    rows = (line.split() for line in output("sinfo", "-h", "-o", "%T %N").splitlines())
    free = {node for state, nodes in rows if state.startswith("idle") for node in hostlist.expand(nodes)}
    top = max(domain.level for domain in topology.domains)
    owners = [{n: d.name for d in topology.domains if d.level == level for n in d.nodes} for level in range(top)][::-1]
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


def occupancies(sinfo: str) -> dict[str, str]:
    """The largest partition as it was captured, and as jobs of mixed sizes might have filled it."""
    rows = [words for line in sinfo.splitlines()[1:] if len(words := line.split()) == 6]
    largest = max({row[0] for row in rows}, key=lambda name: sum(int(row[3]) for row in rows if row[0] == name))
    states = {node: row[4] for row in rows if row[0] == largest for node in hostlist.expand(row[5])}
    nodes = sorted(states, key=hostlist.natural)
    free_sets = {"captured": {node for node in nodes if states[node] == "idle"}}
    for seed, part in OCCUPANCIES.items():
        draw, free = random.Random(seed), set(nodes)
        while len(free) > part * len(nodes):
            first = draw.randrange(len(nodes))
            free -= set(nodes[first : first + 2 ** draw.randrange(6)])
        free_sets[f"{part:.0%} free"] = free
    return {
        name: "".join(
            f"gpu* up infinite {len(own)} {state} {hostlist.describe(own)}\n"
            for state, own in (("idle", free), ("alloc", set(nodes) - free))
        )
        for name, free in free_sets.items()
    }


def made_up_machine(folder: Path) -> list[Path]:
    """Ten cells of ten leaves, whose nodes are not consecutive by name."""
    lines = [
        f"SwitchName=l{leaf} Nodes={','.join(f'n{leaf // 10 * 120 + leaf % 10 + 10 * i}' for i in range(12))}"
        for leaf in range(100)
    ]
    lines += [f"SwitchName=c{cell} Switches=l[{cell * 10}-{cell * 10 + 9}]" for cell in range(10)]
    (folder / "made-up").write_text("\n".join([*lines, "SwitchName=top Switches=c[0-9]"]))
    (folder / "sinfo").write_text("PARTITION\ngpu* up infinite 1199 idle n[1-1199]\ngpu* up infinite 1 alloc n0\n")
    return [folder / "made-up", folder / "sinfo"]


def replay(topology: Path, sinfo: Path) -> list[Result]:
    inside = "cd $(mktemp -d) && python /opt/hpckit/benchmarks/placement.py --inside"
    lines = output(str(HERE.parent / "slurm/cluster"), "replay", str(topology), str(sinfo), "--", "sh", "-c", inside)
    return [json.loads(line) for line in lines.splitlines()]


def plot(results: list[Result], file: Path) -> None:
    target = HERE / ".peers/plot"
    if not target.exists():
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", target, "matplotlib"], check=True)
    sys.path.append(str(target))
    from matplotlib.figure import Figure

    machines = list(dict.fromkeys(result["machine"] for result in results))
    figure = Figure(figsize=(4.6 * len(machines), 6), layout="constrained")
    grid = figure.subplots(2, len(machines), squeeze=False, sharex=True)
    for (row, level, label), (column, machine) in itertools.product(
        ((0, 0, "top-level groups"), (1, -1, "leaves")), enumerate(machines)
    ):
        axes, own = grid[row][column], [result for result in results if result["machine"] == machine]
        sizes = sorted({result["size"] for result in own})
        for who, colour in (("sbatch", "#d1603d"), ("hpckit", "#2274a5")):
            spans = [[result[who][level] for result in own if result["size"] == size] for size in sizes]
            axes.fill_between(sizes, [*map(min, spans)], [*map(max, spans)], color=colour, alpha=0.15, linewidth=0)
            axes.plot(sizes, [*map(statistics.mean, spans)], "o-", color=colour, label=who)
        axes.set(xscale="log", xticks=sizes, xticklabels=sizes, ylabel=f"{label} spanned", ylim=(0, None))
        axes.set(**{"xlabel": "nodes in the job"} if row else {"title": machine})
        axes.minorticks_off()
    grid[0][0].legend(title="mean and range over occupancies")
    figure.savefig(file, dpi=110)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("captures", nargs="*", type=Path)
    parser.add_argument("--plot", type=Path, default=HERE / ".peers/placement.png")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        measure()
        return 0
    if len(options.captures) % 2:
        parser.error("give a topology and an sinfo for each machine")
    results: list[Result] = []
    with tempfile.TemporaryDirectory() as folder:
        captures = options.captures or made_up_machine(Path(folder))
        for topology, sinfo in zip(captures[::2], captures[1::2], strict=True):
            for name, text in occupancies(sinfo.read_text()).items():
                (seeded := Path(folder, "seeded")).write_text(text)
                for result in replay(topology, seeded):
                    results.append(result | {"machine": topology.stem, "occupancy": name})
                    print(*(f"{key}={value}" for key, value in results[-1].items()), file=sys.stderr)
    plot(results, options.plot)
    misses = {
        "more top-level groups than the minimum": sum(r["hpckit"][0] != r["fewest"] for r in results),
        "worse than plain sbatch": sum(r["hpckit"] > r["sbatch"] for r in results),
        "needless changes of leaf between ranks": sum(r["leaf_changes"] != r["hpckit"][-1] - 1 for r in results),
    }
    for miss, count in misses.items():
        print(f"{miss}: {count} of {len(results)} jobs")
    slowest, queries = max(r["plan_seconds"] for r in results), sorted({r["queries"] for r in results})
    print(f"planning adds at most {slowest:.2f} s to Slurm's answers, in {queries} queries; plot: {options.plot}")
    ratios = {
        f"{name}_vs_sbatch": round(
            statistics.geometric_mean(r["sbatch"][level] / r["hpckit"][level] for r in results), 2
        )
        for name, level in (("groups", 0), ("leaves", -1))
    }
    print(json.dumps(ratios))
    return int(any(misses.values()))


if __name__ == "__main__":
    sys.exit(main())
