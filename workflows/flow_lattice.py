"""What flow.yaml calls: an Arnold-Beltrami-Childress flow in a periodic box, on the D3Q19 lattice with BGK collisions.

The flow keeps its shape and fades as exp(-viscosity k^2 t). Lengths are cells, and times are steps.
"""

import itertools
from typing import Any

import numpy as np

import hpckit

MOVES = np.array([move for move in itertools.product((-1, 0, 1), repeat=3) if np.abs(move).sum() < 3])
WEIGHTS = np.array([1 / 3, 1 / 18, 1 / 36])[np.abs(MOVES).sum(axis=1)]
RELAXATION = 0.8
VISCOSITY = (RELAXATION - 0.5) / 3
SPEED = 0.01


def exact(z: Any, y: Any, x: Any, cells: int, step: float) -> Any:
    k = 2 * np.pi / cells
    parts = (np.sin(k * y) + np.cos(k * x), np.sin(k * x) + np.cos(k * z), np.sin(k * z) + np.cos(k * y))
    return SPEED * np.exp(-VISCOSITY * k**2 * step) * np.stack(np.broadcast_arrays(*parts))


def equilibrium(density: Any, velocity: Any) -> Any:
    along = 3 * sum(np.multiply.outer(MOVES[:, axis], velocity[axis]) for axis in range(3))
    return WEIGHTS[:, None, None, None] * density * (1 + along + along**2 / 2 - 1.5 * (velocity**2).sum(axis=0))


def moments(f: Any) -> tuple[Any, Any]:
    """The density and the velocity."""
    density = sum(f)
    return density, np.stack([sum(f[along > 0]) - sum(f[along < 0]) for along in MOVES.T]) / density


def start(subdomain: hpckit.Subdomain) -> hpckit.Fields:
    z, y, x = subdomain.coordinates
    velocity = exact(z, y, x, subdomain.grid.shape[0], step=0)
    return {"f": equilibrium(1 - 1.5 * (velocity**2).sum(axis=0), velocity)}


def stream_and_collide(old: hpckit.Fields, new: hpckit.Fields) -> None:
    """`old` is one cell larger on every side than `new`."""
    f = new["f"]
    for number, move in enumerate(MOVES):
        z, y, x = (slice(1 - by, 1 - by + n) for by, n in zip(move, f.shape[1:], strict=True))
        f[number] = old["f"][number, z, y, x]
    f += (equilibrium(*moments(f)) - f) / RELAXATION


def show(fields: hpckit.Fields) -> hpckit.Fields:
    velocity = moments(fields["f"])[1].astype(np.float32)
    return {"velocity": velocity, "speed": np.sqrt((velocity**2).sum(axis=0))}


def simulate(cells: int, timesteps: int, out: str, ctx: hpckit.Context) -> None:
    grid = hpckit.Grid((cells, cells, cells), halo=1, periodic=True)
    with hpckit.Domain(grid, hpckit.Stencil(start, stream_and_collide, show), ctx) as domain:
        print(domain)
        domain.run(timesteps, hpckit.Output(out, every=max(timesteps // 24, 1)))


def check(field: str) -> float:
    """The last snapshot's relative error. The method is of second order, so it must fall as 1 / cells^2."""
    store = hpckit.open_store(field)
    z, y, x = np.ix_(*(store[axis][:] for axis in "zyx"))
    wanted = exact(z, y, x, z.size, step=store["time"][-1])
    error = float(np.linalg.norm(store["velocity"][-1] - wanted) / np.linalg.norm(wanted))
    print(f"the flow differs from the exact solution by {error:.3%}")
    if not error < 15 / z.size**2:
        raise hpckit.HpckitError(f"an error of {error:.2%} is too large for {z.size} cells", "Check the kernel.")
    return error
