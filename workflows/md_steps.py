"""The functions that md.yaml calls."""

import itertools
import math
import statistics
from pathlib import Path
from typing import Any

#: Lennard-Jones liquids: mass in u, sigma in nm, and epsilon in kJ/mol.
LIQUIDS = {"argon": (39.948, 0.3405, 0.996), "krypton": (83.798, 0.3636, 1.36), "methane": (16.043, 0.373, 1.23)}
ATOMS_PER_EDGE = 7
AXES = {"density": "density (kg/m³)", "diffusion": "self-diffusion coefficient (10⁻⁵ cm²/s)"}

TOPOLOGY = """\
[ defaults ]
1 2
[ atomtypes ]
LJ {mass} 0 A {sigma} {epsilon}
[ moleculetype ]
LIQ 0
[ atoms ]
1 LJ 1 LIQ LJ 1
[ system ]
{name}
[ molecules ]
LIQ {atoms}
"""


def build(out: str) -> None:
    """Write NAME.gro and NAME.top for each liquid, and for a system whose atoms overlap."""
    Path(out).mkdir(exist_ok=True)
    for name, (mass, sigma, epsilon) in LIQUIDS.items():
        _write_system(Path(out, name), mass, sigma, epsilon, spacing=1.12 * sigma)
    _write_system(Path(out, "broken"), *LIQUIDS["argon"], spacing=0.01)


def _write_system(path: Path, mass: float, sigma: float, epsilon: float, spacing: float) -> None:
    """A cubic lattice of atoms that are `spacing` nm apart, in a box that suits the liquid."""
    sites = list(itertools.product(range(ATOMS_PER_EDGE), repeat=3))
    lines = [path.name, str(len(sites))]
    for number, site in enumerate(sites, start=1):
        position = "".join(f"{spacing * index:8.3f}" for index in site)
        lines.append(f"{number:5}LIQ     LJ{number:5}{position}")
    lines.append(f"{ATOMS_PER_EDGE * 1.12 * sigma:10.5f}" * 3)
    path.with_suffix(".gro").write_text("\n".join(lines) + "\n")
    topology = TOPOLOGY.format(name=path.name, atoms=len(sites), mass=mass, sigma=sigma, epsilon=epsilon)
    path.with_suffix(".top").write_text(topology)


def average(replicas: list[dict[str, float]]) -> dict[str, float | None]:
    """The mean of each quantity, and its standard error. One replica alone gives no error."""
    result: dict[str, float | None] = {"replicas": len(replicas)}
    for quantity in AXES:
        samples = [replica[quantity] for replica in replicas]
        result[quantity] = statistics.mean(samples)
        result[f"{quantity}_error"] = None
        if len(samples) > 1:
            result[f"{quantity}_error"] = statistics.stdev(samples) / math.sqrt(len(samples))
    return result


def plot(points: list[dict[str, Any]], averages: list[dict[str, Any]], out: str) -> None:
    """One panel for each quantity, and one curve for each system. `points` has each average's system and T."""
    from matplotlib.figure import Figure

    curves: dict[str, list[dict[str, Any]]] = {}
    for point, mean in sorted(zip(points, averages, strict=True), key=lambda pair: pair[0]["T"]):
        curves.setdefault(Path(point["system"]).stem, []).append(point | mean)

    figure = Figure(figsize=(9, 4), layout="constrained")
    figure.suptitle("Lennard-Jones liquids at 50 bar: mean and standard error of the replicas")
    for panel, (quantity, label) in zip(figure.subplots(1, len(AXES)), AXES.items(), strict=True):
        for name, rows in curves.items():
            temperatures, means = [row["T"] for row in rows], [row[quantity] for row in rows]
            errors = [row[f"{quantity}_error"] or 0 for row in rows]
            panel.errorbar(temperatures, means, errors, marker="o", markersize=4, capsize=3, label=name)
        panel.set(xlabel="temperature (K)", ylabel=label, ylim=(0, None))
    figure.legend(*panel.get_legend_handles_labels(), loc="outside right center")
    figure.savefig(out, dpi=100)
