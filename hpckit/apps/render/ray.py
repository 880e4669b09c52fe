"""One ray's way through a brick on a CPU; march.cu does the same sums. Points are (z, y, x), in the volume's cells.

A ray's samples are numbered from where it enters the volume, and each belongs to exactly one brick. So bricks that
are marched in order leave the same bits as the volume in one piece.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from numpy import float32

from hpckit.apps.cells import Value, anyone, fma, least, most, pick, pick_four, pick_two, real, root, where, whole

Triple = tuple[Value, Value, Value]
Colour = tuple[Value, Value, Value, Value]

#: Entries of the transfer function. One more follows them, for NaN.
ENTRIES = 1024
#: Empty space is mapped in cubes of 2^SHIFT cells a side.
SHIFT = 2

_ZERO, _HALF, _ONE = float32(0), float32(0.5), float32(1)
_LAST, _MISSING, _CUBE = float32(ENTRIES - 1), float32(ENTRIES), float32(2**SHIFT)
#: A ray ends once less than this of what lies behind would show.
OPAQUE = float32(1 / 128)
FAR, ALMOST, FLAT = float32(2**24), float32(0.98), float32(0.05)
AMBIENT, DIFFUSE = float32(0.5), float32(0.6)
#: Fours of samples between two looks at the map of empty space.
_BURSTS = 2


class Rays(NamedTuple):
    """Parallel rays. The one of a pixel passes through `corner` + row x `down` + column x `right`."""

    corner: Triple
    down: Triple
    right: Triple
    #: From one sample to the next. No part of it is 0.
    step: Triple
    #: The box that is shown.
    low: Triple
    high: Triple


class Extent(NamedTuple):
    """A brick: the box whose samples are its own, and the larger one that its cells span."""

    low: Triple
    high: Triple
    first: Triple
    #: Just short of the last cell, so that every sample has a next one.
    last: Triple
    #: The last cell, counted from the first.
    top: Triple
    #: Between planes and between rows: of the cells, then of the map.
    strides: tuple[int, int, int, int]


class Paint(NamedTuple):
    #: A value's entry in the transfer function is (value - `base`) x `scale`.
    base: Value
    scale: Value
    shaded: bool
    #: Turns a difference of values along each axis into a slope in entries; and where the light comes from.
    slope: Triple
    lamp: Triple


def trace(
    cells: Any, empty: Any, table: Any, rays: Rays, extent: Extent, paint: Paint, pixel: Triple, colour: Colour
) -> Colour:
    """Add the brick behind `colour`: red, green, blue, and the part of the light that still gets through.

    `pixel` is a row, a column, and the number of steps after which something solid ends the ray.
    """
    origin, step = _along(_along(rays.corner, rays.down, pixel[0]), rays.right, pixel[1]), rays.step
    enter, leave = _span(origin, step, rays.low, rays.high)
    origin, count = _along(origin, step, enter + _HALF), least(leave, pixel[2]) - (enter + _HALF)
    first, last = _span(origin, step, extent.low, extent.high)
    n0, last = _ceiling(first), least(last, count)
    while anyone((n0 < last) & (colour[3] > OPAQUE)):
        leap = _leap(empty, extent, _along(origin, step, n0), step)
        n0 = n0 + leap
        if not anyone((n0 < last) & (colour[3] > OPAQUE) & (leap < _ONE)):
            continue
        # Four samples at a time, stage by stage: one alone would keep a processor waiting for its own results.
        for _ in range(_BURSTS):
            n1, n2, n3 = n0 + _ONE, n0 + float32(2), n0 + float32(3)
            p0, p1 = _along(origin, step, n0), _along(origin, step, n1)
            p2, p3 = _along(origin, step, n2), _along(origin, step, n3)
            c0, c1, c2, c3 = _cell(extent, p0), _cell(extent, p1), _cell(extent, p2), _cell(extent, p3)
            v0, v1 = _value(cells, extent, c0), _value(cells, extent, c1)
            v2, v3 = _value(cells, extent, c2), _value(cells, extent, c3)
            e0, e1, e2, e3 = _entry(paint, v0), _entry(paint, v1), _entry(paint, v2), _entry(paint, v3)
            colour = _blend(cells, extent, paint, colour, pick_four(table, e0), p0, n0 < last)
            colour = _blend(cells, extent, paint, colour, pick_four(table, e1), p1, n1 < last)
            colour = _blend(cells, extent, paint, colour, pick_four(table, e2), p2, n2 < last)
            colour = _blend(cells, extent, paint, colour, pick_four(table, e3), p3, n3 < last)
            n0 = n3 + _ONE
    return colour


def _entry(paint: Paint, value: Value) -> Value:
    """Where the value's colour starts in the table."""
    entry = fma(value - paint.base, paint.scale, _HALF)
    return whole(where(entry >= entry, least(most(entry, _ZERO), _LAST), _MISSING)) * 4


def _blend(cells: Any, extent: Extent, paint: Paint, colour: Colour, own: Colour, point: Triple, due: Value) -> Colour:
    weight = where(due & (colour[3] > OPAQUE), colour[3], _ZERO) * own[3]
    clear = colour[3] - weight
    if paint.shaded and anyone(weight > _ZERO):
        weight = weight * _light(cells, extent, paint, point)
    return fma(weight, own[0], colour[0]), fma(weight, own[1], colour[1]), fma(weight, own[2], colour[2]), clear


def _along(start: Triple, step: Triple, count: Value) -> Triple:
    return fma(count, step[0], start[0]), fma(count, step[1], start[1]), fma(count, step[2], start[2])


def _span(origin: Triple, step: Triple, low: Triple, high: Triple) -> tuple[Value, Value]:
    """The steps after which a ray enters a box, and leaves it."""
    z0, y0, x0 = (low[0] - origin[0]) / step[0], (low[1] - origin[1]) / step[1], (low[2] - origin[2]) / step[2]
    z1, y1, x1 = (high[0] - origin[0]) / step[0], (high[1] - origin[1]) / step[1], (high[2] - origin[2]) / step[2]
    return most(most(least(z0, z1), least(y0, y1)), least(x0, x1)), least(
        least(most(z0, z1), most(y0, y1)), most(x0, x1)
    )


def _ceiling(value: Value) -> Value:
    below = real(whole(least(most(value, _ZERO), FAR)))
    return where(below < value, below + _ONE, below)


def _in_brick(extent: Extent, point: Triple) -> Triple:
    """From the brick's first cell. Rays that have ended are still computed, so a point may lie anywhere."""
    return (
        least(most(point[0], extent.first[0]), extent.last[0]) - extent.first[0],
        least(most(point[1], extent.first[1]), extent.last[1]) - extent.first[1],
        least(most(point[2], extent.first[2]), extent.last[2]) - extent.first[2],
    )


def _cell(extent: Extent, point: Triple) -> tuple[Value, Value, Value, Value]:
    """The index of the cell before a point, and how far beyond it the point lies along each axis."""
    z, y, x = _in_brick(extent, point)
    k, j, i = whole(z), whole(y), whole(x)
    return k * extent.strides[0] + j * extent.strides[1] + i, z - real(k), y - real(j), x - real(i)


def _value(cells: Any, extent: Extent, cell: tuple[Value, Value, Value, Value]) -> Value:
    at, w, v, u = cell
    plane, row = extent.strides[0], extent.strides[1]
    near = _mix((_mix(pick_two(cells, at, 0), u), _mix(pick_two(cells, at, row), u)), v)
    far = _mix((_mix(pick_two(cells, at, plane), u), _mix(pick_two(cells, at, plane + row), u)), v)
    return _mix((near, far), w)


def _mix(ends: tuple[Value, Value], part: Value) -> Value:
    return fma(part, ends[1] - ends[0], ends[0])


def _leap(empty: Any, extent: Extent, point: Triple, step: Triple) -> Value:
    """How many samples from this one on are sure to be clear. The map counts the cubes to the nearest that is not."""
    z, y, x = _in_brick(extent, point)
    k, j, i = whole(z) >> SHIFT, whole(y) >> SHIFT, whole(x) >> SHIFT
    cubes = pick(empty, k * extent.strides[2] + j * extent.strides[3] + i, 0)
    steps = least(least(_to_wall(z, k, cubes, step[0]), _to_wall(y, j, cubes, step[1])), _to_wall(x, i, cubes, step[2]))
    return where(cubes > _ZERO, most(real(whole(least(steps, FAR) + ALMOST)), _ONE), _ZERO)


def _to_wall(position: Value, cube: Value, cubes: Value, step: Value) -> Value:
    wall = real(cube) + (cubes if step > _ZERO else _ONE - cubes)
    return (wall * _CUBE - position) * (_ONE / step)


def _light(cells: Any, extent: Extent, paint: Paint, point: Triple) -> Value:
    """How brightly the surface through this point is lit, from either side. Where there is none, fully.

    Its slope along an axis is the difference of the values half a cell either way. One of those lies among the eight
    cells around the point, and the other takes four more.
    """
    z, y, x = _in_brick(extent, point)
    at, w, v, u = _cell(extent, point)
    plane, row = extent.strides[0], extent.strides[1]
    a, b = pick_two(cells, at, 0), pick_two(cells, at, row)
    c, d = pick_two(cells, at, plane), pick_two(cells, at, plane + row)
    in_a, in_b, in_c, in_d = _mix(a, u), _mix(b, u), _mix(c, u), _mix(d, u)

    beyond = at + _outward(z, w, extent.top[0]) * plane
    outer = _mix((_mix(pick_two(cells, beyond, 0), u), _mix(pick_two(cells, beyond, row), u)), v)
    dz = _slope(_mix((in_a, in_b), v), _mix((in_c, in_d), v), outer, w) * paint.slope[0]

    beyond = at + _outward(y, v, extent.top[1]) * row
    outer = _mix((_mix(pick_two(cells, beyond, 0), u), _mix(pick_two(cells, beyond, plane), u)), w)
    dy = _slope(_mix((in_a, in_c), w), _mix((in_b, in_d), w), outer, v) * paint.slope[1]

    beyond = at + _outward(x, u, extent.top[2])
    outer = _across(
        pick(cells, beyond, 0), pick(cells, beyond, row), pick(cells, beyond, plane), pick(cells, beyond, plane + row),
        v, w,
    )  # fmt: skip
    dx = _slope(_across(a[0], b[0], c[0], d[0], v, w), _across(a[1], b[1], c[1], d[1], v, w), outer, u) * paint.slope[2]

    towards = dz * paint.lamp[0] + dy * paint.lamp[1] + dx * paint.lamp[2]
    facing = (most(towards, _ZERO - towards) + FLAT) / (root(dz * dz + dy * dy + dx * dx) + FLAT)
    return fma(least(facing, _ONE), DIFFUSE, AMBIENT)


def _outward(position: Value, part: Value, top: Value) -> Value:
    """From the cell before a position to the third nearest, or at the brick's end to its last."""
    before = position - part
    return whole(least(most(before + where(part < _HALF, _ZERO - _ONE, _ONE + _ONE), _ZERO), top) - before)


def _slope(before: Value, after: Value, outer: Value, part: Value) -> Value:
    inner, off_centre = after - before, part - _HALF
    beside = where(part < _HALF, before - outer, outer - after)
    return _mix((inner, beside), most(off_centre, _ZERO - off_centre))


def _across(a: Value, b: Value, c: Value, d: Value, v: Value, w: Value) -> Value:
    return _mix((_mix((a, b), v), _mix((c, d), v)), w)
