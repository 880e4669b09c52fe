"""One cell's time step, for the CPU and the GPU alike."""

from __future__ import annotations

from typing import Any

from numpy import float32

from hpckit.apps.cells import Value, fma, load

#: The stencil reaches this many cells each way.
REACH = 4
#: The eighth-order second derivative, from the centre outwards.
WEIGHTS = (-205 / 72, 8 / 5, -1 / 5, 8 / 315, -1 / 560)

_W1, _W2, _W3, _W4 = (float32(weight) for weight in WEIGHTS[1:])
_CENTRE = float32(-6 * sum(map(float, (_W1, _W2, _W3, _W4))))


def next_pressure(
    now: Any, at: int, row: int, column: tuple[Value, ...], before: Value, courant: Value, damping: Value
) -> Value:
    """The next time level of the cell `now[at]`, whose last one was `before`.

    Its neighbours along y are `row` cells apart; with 0, nothing varies along y. `column` holds the nine values along
    z, which callers keep in registers from plane to plane. `courant` is (v dt / h) squared.
    """
    centre = column[4]
    near = fma(_W1, _ring(now, at, 1, row) + (column[3] + column[5]), _CENTRE * centre)
    near = fma(_W2, _ring(now, at, 2, row) + (column[2] + column[6]), near)
    far = _W3 * (_ring(now, at, 3, row) + (column[1] + column[7]))
    far = fma(_W4, _ring(now, at, 4, row) + (column[0] + column[8]), far)
    return damping * fma(courant, near + far, (centre + centre) - damping * before)


def column_at(now: Any, at: int, plane: int) -> tuple[Value, ...]:
    return (
        load(now, at - 4 * plane), load(now, at - 3 * plane), load(now, at - 2 * plane), load(now, at - plane),
        load(now, at),
        load(now, at + plane), load(now, at + 2 * plane), load(now, at + 3 * plane), load(now, at + 4 * plane),
    )  # fmt: skip


def moved_on(column: tuple[Value, ...], value: Value) -> tuple[Value, ...]:
    return column[1], column[2], column[3], column[4], column[5], column[6], column[7], column[8], value


def _ring(now: Any, at: int, distance: int, row: int) -> Value:
    along_x = load(now, at - distance) + load(now, at + distance)
    return along_x + (load(now, at - distance * row) + load(now, at + distance * row))
