"""The ray marcher. Everything that Numba inlines is in this file, because its cache does not notice changes in others.

Points are (z, y, x), in cells of the volume.
"""

from __future__ import annotations

import math

import numpy as np
from numba import njit
from numpy.typing import NDArray

Floats = NDArray[np.float32]

#: Cells to the edge of a brick. A brick with nothing to show is crossed without sampling.
BRICK = 8
#: Cells between samples.
STEP = 0.7
_OPAQUE = 0.02


@njit(fastmath=True)  # type: ignore[untyped-decorator]
def _sample(volume: Floats, z: float, y: float, x: float) -> float:
    k = min(max(int(z), 0), volume.shape[0] - 2)
    j = min(max(int(y), 0), volume.shape[1] - 2)
    i = min(max(int(x), 0), volume.shape[2] - 2)
    w, v, u = z - k, y - j, x - i
    near = (volume[k, j, i] * (1 - u) + volume[k, j, i + 1] * u) * (1 - v)
    near += (volume[k, j + 1, i] * (1 - u) + volume[k, j + 1, i + 1] * u) * v
    far = (volume[k + 1, j, i] * (1 - u) + volume[k + 1, j, i + 1] * u) * (1 - v)
    far += (volume[k + 1, j + 1, i] * (1 - u) + volume[k + 1, j + 1, i + 1] * u) * v
    return near * (1 - w) + far * w  # type: ignore[no-any-return]


@njit(fastmath=True)  # type: ignore[untyped-decorator]
def _light(volume: Floats, z: float, y: float, x: float, lamp: Floats) -> float:
    """How brightly the surface through this point is lit, from either side."""
    dz = _sample(volume, z + 0.5, y, x) - _sample(volume, z - 0.5, y, x)
    dy = _sample(volume, z, y + 0.5, x) - _sample(volume, z, y - 0.5, x)
    dx = _sample(volume, z, y, x + 0.5) - _sample(volume, z, y, x - 0.5)
    facing = abs(dz * lamp[0] + dy * lamp[1] + dx * lamp[2]) / (math.sqrt(dz * dz + dy * dy + dx * dx) + 1e-12)
    return 0.55 + 0.55 * facing  # type: ignore[no-any-return]


@njit(nogil=True, cache=True)  # type: ignore[untyped-decorator]
def brick_peaks(volume: Floats) -> Floats:
    """The largest magnitude that a sample in each brick can have."""
    nz, ny, nx = volume.shape
    peaks = np.zeros(((nz - 1) // BRICK + 1, (ny - 1) // BRICK + 1, (nx - 1) // BRICK + 1), np.float32)
    for k, j, i in np.ndindex(peaks.shape):
        peak = np.float32(0)
        for z in range(k * BRICK, min((k + 1) * BRICK + 1, nz)):
            for y in range(j * BRICK, min((j + 1) * BRICK + 1, ny)):
                for x in range(i * BRICK, min((i + 1) * BRICK + 1, nx)):
                    peak = max(peak, abs(volume[z, y, x]))
        peaks[k, j, i] = peak
    return peaks


@njit(nogil=True, cache=True, fastmath=True)  # type: ignore[untyped-decorator]
def march(
    volume: Floats,
    visible: NDArray[np.bool_],
    table: Floats,
    origins: Floats,
    ray: Floats,
    spans: Floats,
    lamp: Floats,
    image: Floats,
) -> None:
    """Lay the volume over `image`, front to back.

    Each pixel's ray starts at its origin and crosses the volume between its two `spans`. `table` gives red, green,
    blue and the opacity of one step for values from -1 to 1.
    """
    half = (len(table) - 1) / 2
    for row, column in np.ndindex(image.shape[0], image.shape[1]):
        red, green, blue, clear = 0.0, 0.0, 0.0, 1.0
        origin = origins[row, column]
        distance, end = spans[row, column, 0] + STEP / 2, spans[row, column, 1]
        while distance < end and clear > _OPAQUE:
            z, y, x = origin[0] + distance * ray[0], origin[1] + distance * ray[1], origin[2] + distance * ray[2]
            distance += STEP
            if not visible[int(z) // BRICK, int(y) // BRICK, int(x) // BRICK]:
                continue
            entry = int((min(max(_sample(volume, z, y, x), -1.0), 1.0) + 1) * half + 0.5)
            opacity = table[entry, 3]
            if opacity > 0:
                weight = clear * opacity * _light(volume, z, y, x, lamp)
                red += weight * table[entry, 0]
                green += weight * table[entry, 1]
                blue += weight * table[entry, 2]
                clear *= 1 - opacity
        image[row, column, 0] = red + clear * image[row, column, 0]
        image[row, column, 1] = green + clear * image[row, column, 1]
        image[row, column, 2] = blue + clear * image[row, column, 2]
