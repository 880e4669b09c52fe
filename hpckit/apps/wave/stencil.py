"""One cell's time step on a CPU. wave.cu does the same sums in the same order."""

from __future__ import annotations

from typing import Any

from numpy import float32

from hpckit.apps.cells import Value, fma
from hpckit.apps.cells import load_wide as load

#: The stencil reaches this many cells each way.
REACH = 4
#: The eighth-order second derivative, from the centre outwards.
WEIGHTS = (-205 / 72, 8 / 5, -1 / 5, 8 / 315, -1 / 560)

W1, W2, W3, W4 = (float32(weight) for weight in WEIGHTS[1:])
CENTRE = float32(-6 * sum(map(float, (W1, W2, W3, W4))))


def next_pressure(
    now: Any, at: int, row: int, column: tuple[Value, ...], before: Value, courant: Value, damping: Value
) -> Value:
    """The next time level of the cell `now[at]`, whose last one was `before`.

    Its neighbours along y are `row` cells apart; with 0, nothing varies along y. `column` holds the nine values along
    z. `courant` is (v dt / h) squared.
    """
    centre = column[4]
    near = fma(W1, _ring(now, at, 1, row) + (column[3] + column[5]), CENTRE * centre)
    near = fma(W2, _ring(now, at, 2, row) + (column[2] + column[6]), near)
    far = W3 * (_ring(now, at, 3, row) + (column[1] + column[7]))
    far = fma(W4, _ring(now, at, 4, row) + (column[0] + column[8]), far)
    return damping * fma(courant, near + far, (centre + centre) - damping * before)


def column_at(now: Any, at: int, plane: int) -> tuple[Value, ...]:
    return (
        load(now, at - 4 * plane), load(now, at - 3 * plane), load(now, at - 2 * plane), load(now, at - plane),
        load(now, at),
        load(now, at + plane), load(now, at + 2 * plane), load(now, at + 3 * plane), load(now, at + 4 * plane),
    )  # fmt: skip


def _ring(now: Any, at: int, distance: int, row: int) -> Value:
    along_x = load(now, at - distance) + load(now, at + distance)
    return along_x + (load(now, at - distance * row) + load(now, at + distance * row))
