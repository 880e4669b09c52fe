"""The numerical choices that follow from a model: the grid, the time step, the frequency and the absorbing layer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

import hpckit
from hpckit.apps.wave.patch import Floats
from hpckit.apps.wave.stencil import REACH, WEIGHTS
from hpckit.apps.wave.velocity import Model

#: The part of the largest stable time step that is used.
SAFETY = 0.9
#: Cells to the source's peak wavelength in the slowest rock: by default, and at least. The wavelet's spectrum ends at
#: 2.5 times its peak, and the stencil's accuracy at 3 cells.
CELLS_PER_WAVELENGTH = 8
FEWEST_CELLS = 7.5
MIN_GRID = 16
#: The absorbing layer's width in cells, where it lies outside the model.
LAYER = 40


@dataclass(frozen=True)
class Scheme:
    """Lengths are metres from the model's top corner, with z down, and times are seconds."""

    model: Model
    grid: hpckit.Grid
    #: The model's size along z, y and x. In two dimensions it is 0 along y.
    size: tuple[float, ...]
    layer: int
    surface: bool
    dt: float
    frequency: float

    @property
    def spacing(self) -> float:
        return self.grid.spacing[0]

    @property
    def flat(self) -> bool:
        return not self.size[1]

    def velocity(self, region: Sequence[slice]) -> Floats:
        """Beyond the model, its edge goes on."""
        axes = zip(region, self.size, strict=True)
        return self.model.sample([self.grid.coordinates(a)[part] / (size or 1) for a, (part, size) in enumerate(axes)])

    def damping(self, axis: int) -> Floats:
        """Each cell's factor for one step along one axis. It sets in gently, since its own edge would reflect."""
        cells = np.arange(self.grid.shape[axis])
        if len(cells) == 1 or not self.layer:
            factors = np.ones(len(cells))
        else:
            edge = cells[::-1] if self.surface and axis == 0 else np.minimum(cells, cells[::-1])
            depth = np.maximum(self.layer - edge, 0) / self.layer
            typical = math.sqrt(self.model.slowest * self.model.fastest) * self.dt / self.spacing
            # In theory this leaves 1 % of a wave that crosses the layer and comes back.
            factors = np.exp(-1.5 * math.log(100) * typical / self.layer * depth**2)
        if self.surface and axis == 0:
            factors[0] = 0
        return factors.astype(np.float32)


def stable_step(spacing: float, fastest: float, dimensions: int) -> float:
    return 2 * spacing / fastest / math.sqrt(dimensions * (abs(WEIGHTS[0]) + 2 * sum(map(abs, WEIGHTS[1:]))))


def cube(model: Model, cells: int, layer: int | None) -> tuple[hpckit.Grid, tuple[float, ...], int]:
    """The model stretched over a cube as deep as it is, whose outer cells absorb. Gives its size and layer too."""
    layer = min(max(cells // 7, REACH), LAYER) if layer is None else layer
    if 2 * layer >= cells:
        raise hpckit.InputError(f"{layer} absorbing cells at each edge fill a grid of {cells}", "Give fewer.")
    return _grid((cells,) * 3, model.extent / (cells - 1), (0, 0, 0)), (model.extent,) * 3, layer


def distortion(model: Model) -> str | None:
    """In words, how `cube` departs from the model's true size."""
    edge = f"a cube of {model.extent / 1000:,.4g} km"
    if not model.size[0]:
        return f"the model gives no depth, and is stretched over {edge}; `spacing` and `size` give it its true size"
    if all(math.isclose(length, model.extent, rel_tol=0.01) for length in model.size):
        return None
    return f"the model keeps its depth but not its width: it fills {edge}; with `spacing` it keeps its proportions"


def to_scale(
    model: Model, spacing: float, given: Sequence[float] | None, layer: int | None, surface: bool
) -> tuple[hpckit.Grid, tuple[float, ...], int]:
    """The model at its true size, with absorbing cells around it. A section stays two-dimensional."""
    layer, axes = LAYER if layer is None else layer, "zx" if model.axes[1] is None else "zyx"
    known = [length for axis, length in zip("zyx", model.size, strict=True) if axis in axes]
    lengths = known if given is None else given
    for doubt in model.doubts:
        if doubt and given is None:
            cause = f"the model's coordinates do not give its size: {doubt.place}: {doubt.cause}"
            raise hpckit.InputError(cause, f"Give `size` as [{', '.join(axes)}] in metres, or state its `units`.")
    if np.shape(lengths) != (len(axes),) or not all(isinstance(n, int | float) and 0 < n < math.inf for n in lengths):
        cause = "the model's coordinates do not give its size" if given is None else f"size is {given!r}"
        raise hpckit.InputError(cause, f"Give `size` as [{', '.join(axes)}] in metres.")
    size = tuple(float(dict(zip(axes, lengths, strict=True)).get(axis, 0)) for axis in "zyx")
    if min(lengths) < 2 * REACH * spacing:
        cause = f"a spacing of {spacing:g} m leaves hardly any cells in a model of {min(lengths):g} m"
        raise hpckit.InputError(cause, f"Give {min(lengths) / (2 * REACH):g} m or less.")
    before = (0 if surface else layer, layer if size[1] else 0, layer)
    shape = [math.ceil(n / spacing - 1e-9) + 1 + pad + layer if n else 1 for n, pad in zip(size, before, strict=True)]
    return _grid(shape, spacing, [-pad * spacing for pad in before]), size, layer


def time_step(model: Model, grid: hpckit.Grid, given: float | None) -> float:
    limit = stable_step(grid.spacing[0], model.fastest, sum(length > 1 for length in grid.shape))
    if given is not None and given >= limit:
        cause = f"dt = {given:g} s is unstable with cells of {grid.spacing[0]:g} m and {model.fastest:,.0f} m/s"
        raise hpckit.InputError(cause, f"Give {SAFETY * limit:.3g} s or less, or leave dt out.")
    return given or SAFETY * limit


def peak_frequency(model: Model, spacing: float, given: float | None) -> float:
    if given is not None and (cells := model.slowest / given / spacing) < FEWEST_CELLS:
        cause = (
            f"the grid is too coarse for {given:g} Hz: at {model.slowest:,.0f} m/s a wavelength is {cells:.1f} cells"
            f" of {spacing:.4g} m, and it needs {FEWEST_CELLS}"
        )
        finer, lower = (model.slowest / CELLS_PER_WAVELENGTH / other for other in (given, spacing))
        raise hpckit.InputError(cause, f"Use cells of {finer:.3g} m, or a frequency of {lower:.3g} Hz.")
    return given or model.slowest / (CELLS_PER_WAVELENGTH * spacing)


def _grid(shape: Sequence[int], spacing: float, origin: Sequence[float]) -> hpckit.Grid:
    """Rows are never cut: the kernels want them long."""
    halo = (REACH, REACH * (shape[1] > 1), 0)
    return hpckit.Grid(shape, halo, corners=False, whole=(2,), spacing=spacing, origin=origin, units="m")
