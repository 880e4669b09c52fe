"""The stencil. Everything that Numba inlines is in this file, because its cache does not notice changes in others."""

from __future__ import annotations

import platform
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

#: The stencil reaches this many cells each way.
REACH = 4
#: The eighth-order second derivative, from the centre outwards.
WEIGHTS = (-205 / 72, 8 / 5, -1 / 5, 8 / 315, -1 / 560)

# The inner loop is vectorised only if its constants are float32 and its indices are plainly not negative.
_CENTRE = np.float32(3 * WEIGHTS[0])
_W1, _W2, _W3, _W4 = (np.float32(weight) for weight in WEIGHTS[1:])
_TWO = np.float32(2)
#: Rows to a block: the nine planes of one block stay in the cache.
_BLOCK = 32
_FLUSH_TO_ZERO = 0x8040


@intrinsic  # type: ignore[untyped-decorator]
def _update_float_mode(_: Any, keep: Any, add: Any) -> Any:
    """Set x86's MXCSR to `old & keep | add`, and give the old value. Other processors need none of this."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if platform.machine() not in ("x86_64", "AMD64"):
            return arguments[1]
        slot = cgutils.alloca_once(builder, ir.IntType(32))
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
        pointer = builder.bitcast(slot, cgutils.voidptr_t)
        builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.sse.stmxcsr"), [pointer])
        old = builder.load(slot)
        builder.store(builder.or_(builder.and_(old, arguments[0]), arguments[1]), slot)
        builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.sse.ldmxcsr"), [pointer])
        return old

    return types.uint32(types.uint32, types.uint32), generate


@njit(nogil=True, cache=True, fastmath={"contract"})  # type: ignore[untyped-decorator]
def advance_planes(
    old: NDArray[np.float32],
    now: NDArray[np.float32],
    courant: NDArray[np.float32],
    damp_z: NDArray[np.float32],
    damp: NDArray[np.float32],
    first: int,
    last: int,
) -> None:
    """Overwrite planes `first` to `last` of `old` with the next time level.

    `old` and `now` have REACH extra cells on every side. `courant` is (v dt / h) squared. `damp_z` and `damp` are the
    absorbing layer's factors along z, and along y and x. Sums are never reordered, so any split gives the same bits.
    """
    # Ahead of the wavefront the field decays into denormal numbers, which are several times slower.
    mode = _update_float_mode(np.uint32(0xFFFFFFFF), np.uint32(_FLUSH_TO_ZERO))
    rows, columns = courant.shape[1], courant.shape[2]
    for block in range(0, rows, _BLOCK):
        for plane in range(first, last):
            z = plane + REACH
            for row in range(block, min(block + _BLOCK, rows)):
                y = row + REACH
                outer = damp_z[plane] * damp[row]
                here, out, speed = now[z, y], old[z, y], courant[plane, row]
                z1, z2, z3, z4 = now[z + 1, y], now[z + 2, y], now[z + 3, y], now[z + 4, y]
                u1, u2, u3, u4 = now[z - 1, y], now[z - 2, y], now[z - 3, y], now[z - 4, y]
                y1, y2, y3, y4 = now[z, y + 1], now[z, y + 2], now[z, y + 3], now[z, y + 4]
                v1, v2, v3, v4 = now[z, y - 1], now[z, y - 2], now[z, y - 3], now[z, y - 4]
                for i in range(columns):
                    x = i + 4
                    laplacian = (
                        _CENTRE * here[x]
                        + _W1 * ((here[i + 3] + here[i + 5]) + (y1[x] + v1[x]) + (z1[x] + u1[x]))
                        + _W2 * ((here[i + 2] + here[i + 6]) + (y2[x] + v2[x]) + (z2[x] + u2[x]))
                        + _W3 * ((here[i + 1] + here[i + 7]) + (y3[x] + v3[x]) + (z3[x] + u3[x]))
                        + _W4 * ((here[i] + here[i + 8]) + (y4[x] + v4[x]) + (z4[x] + u4[x]))
                    )
                    factor = outer * damp[i]
                    out[x] = factor * (_TWO * here[x] + speed[i] * laplacian - factor * out[x])
    _update_float_mode(np.uint32(0), mode)
