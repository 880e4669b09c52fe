"""Where hpckit's jobs land on real networks, and how long they wait for that, beside plain sbatch.

    python benchmarks/placement.py [TOPOLOGY SINFO]... [--only quiet|busy] [--seeds N] [--jobs N] [--plot FILE]

Each pair is a machine's `scontrol show topology` and `sinfo`; with none, a made-up machine is used. A real slurmctld
is loaded with the machine, and the results are the nodes that it allocates.

quiet: at the captured occupancy and at seeded ones, with no queue, each job comes from sbatch and from hpckit.
busy: the first machine gets a seeded stream of jobs, once for each way of submitting the measured ones among them.
It needs a C compiler, on Linux.

Targets for `compact` on the busy machine, as sbatch's figure over its own: 1.3 in groups, and 0.9 in waits.
A group is a switch just under the top one, with its nodes.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

from benchmarks.placement_parts import comparison, container, figures, machine, trials  # noqa: E402

#: Controllers that run at once. On their own clocks, they do not disturb each other.
AT_ONCE = 2


def quiet(image: str, machines: Sequence[machine.Machine], plot: Path) -> tuple[dict[str, float], int]:
    """The ratios, and how many results miss what hpckit promises."""
    results: list[dict[str, Any]] = [result for own in machines for result in trials.with_no_queue(image, own)]
    figures.plot_quiet(results, plot)
    misses = {
        "more groups than the minimum": sum(r["hpckit"][0] != r["fewest"] for r in results),
        "worse than plain sbatch": sum(r["hpckit"] > r["sbatch"] for r in results),
        "needless changes of leaf between ranks": sum(r["leaf_changes"] != r["hpckit"][-1] - 1 for r in results),
    }
    for miss, count in misses.items():
        print(f"{miss}: {count} of {len(results)} jobs")
    slowest, queries = max(r["plan_seconds"] for r in results), sorted({r["queries"] for r in results})
    print(f"planning adds at most {slowest:.2f} s to Slurm's answers, in {queries} queries; plot: {plot}")
    ratios = {
        f"{name}_vs_sbatch": statistics.geometric_mean(r["sbatch"][level] / r["hpckit"][level] for r in results)
        for name, level in (("groups", 0), ("leaves", -1))
    }
    return ratios, sum(misses.values())


def busy(image: str, replayed: machine.Machine, seeds: int, jobs: int, plot: Path) -> dict[str, float]:
    with ThreadPoolExecutor(AT_ONCE) as beside:
        runs = {
            way: [beside.submit(trials.when_busy, image, replayed, way, seed, jobs) for seed in range(1, seeds + 1)]
            for way in comparison.WAYS
        }
    outcomes = {way: comparison.pooled([run.result() for run in own]) for way, own in runs.items()}
    figures.plot_busy(outcomes, plot)
    print(f"{comparison.describe(outcomes)}\nplot: {plot}")
    span, wait = comparison.compare(outcomes["sbatch"], outcomes["compact"])
    return {"busy_span_vs_sbatch": span.mean, "busy_wait_vs_sbatch": wait.mean}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("captures", nargs="*", type=Path)
    parser.add_argument("--only", choices=("quiet", "busy"))
    parser.add_argument("--seeds", type=int, default=2, help="streams of jobs for the busy machine")
    parser.add_argument("--jobs", type=int, default=60, help="measured jobs in each stream")
    parser.add_argument("--plot", type=Path, default=HERE / ".peers/placement.png", help="busy adds -busy to its name")
    options = parser.parse_args()
    if len(options.captures) % 2:
        parser.error("give a topology and an sinfo for each machine")
    if min(options.seeds, options.jobs) < 1:
        parser.error("--seeds and --jobs take 1 or more")
    pairs = zip(options.captures[::2], options.captures[1::2], strict=True)
    machines = [machine.captured(topology, sinfo) for topology, sinfo in pairs] or [machine.made_up()]
    image = container.find_image()
    ratios: dict[str, float] = {}
    misses = 0
    if options.only != "busy":
        ratios, misses = quiet(image, machines, options.plot)
    if options.only != "quiet":
        plot = options.plot.with_stem(f"{options.plot.stem}-busy")
        ratios |= busy(image, machines[0], options.seeds, options.jobs, plot)
    print(json.dumps({name: round(ratio, 2) for name, ratio in ratios.items()}))
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())
