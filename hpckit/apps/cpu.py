"""Compiles kernels for the CPU."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Any

from numba import njit

from hpckit.apps import cells, lanes

#: No kernel allocates, and counting references to arrays would cost an inner loop more than its arithmetic.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_TRANSLATED = dict(lanes.PRIMITIVES)


def kernel(function: Any, **constants: int) -> Any:
    """Compile `function` at its first call, with all that it calls inlined, and keep the code on disk.

    `constants` replace globals of its module.
    """
    copy = cells.translate(function, njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS), _TRANSLATED)
    # Numba's cache watches only the kernel's own file, so the name stands for all the others.
    sources = sorted({*cells.source_files(function), lanes.__file__, __file__})
    text = b"".join(Path(file).read_bytes() for file in sources) + repr(constants).encode()
    copy.__qualname__ += f"_{hashlib.sha256(text).hexdigest()[:12]}"
    copy.__globals__.update(constants)
    try:
        return njit(cache=True, **_OPTIONS)(copy)
    except RuntimeError:  # no folder for the cache can be written, as in some containers
        return njit(**_OPTIONS)(copy)
