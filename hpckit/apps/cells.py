"""What a CPU kernel's per-cell function may call, and how it is compiled.

A per-cell function is plain Python on numbers, flat arrays and the primitives below, whose bodies say what they mean
for one cell. Compiled, its numbers are SIMD vectors (see `lanes`), so it has no `if` on them: it has `where` and
`anyone`. Nothing is reordered and nothing is fused unless it says `fma`, so a cell's bits do not depend on who
computes it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

from numpy import float32, int32, uintp

#: A number, or a vector of them.
Value = Any


def fma(a: Value, b: Value, c: Value) -> Value:
    return a * b + c


def where(condition: Value, a: Value, b: Value) -> Value:
    return a if condition else b


def anyone(condition: Value) -> Value:
    return condition


def least(a: Value, b: Value) -> Value:
    """`b` if `a` is NaN."""
    return a if a < b else b


def most(a: Value, b: Value) -> Value:
    """`b` if `a` is NaN."""
    return a if a > b else b


def root(a: Value) -> Value:
    return float32(math.sqrt(a))


def whole(a: Value) -> Value:
    return int32(a)


def real(a: Value) -> Value:
    return float32(a)


def load(array: Any, index: Value) -> Value:
    """The cell at `index`; compiled, the cells from there on."""
    return array[uintp(index)]  # a signed index would be tested for counting from the end


def load_wide(array: Any, index: Value) -> Value:
    """The same, with as many cells as the processor's vectors hold."""
    return load(array, index)


def pick(array: Any, index: Value, offset: int) -> Value:
    """`offset` is the same in every lane, which saves taking the sum apart."""
    return load(array, index + offset)


def pick_two(array: Any, index: Value, offset: int) -> tuple[Value, Value]:
    return load(array, index + offset), load(array, index + offset + 1)


def pick_four(array: Any, index: Value) -> tuple[Value, Value, Value, Value]:
    return load(array, index), load(array, index + 1), load(array, index + 2), load(array, index + 3)


def translate(function: Any, wrap: Callable[[Any], Any], done: dict[Any, Any]) -> Any:
    """A copy of `function` in which each plain function that it calls is wrapped, or replaced as `done` says."""
    names = dict(function.__globals__)
    for name, called in _callees(function).items():
        if called not in done:
            done[called] = wrap(translate(called, wrap, done))
        names[name] = done[called]
    return FunctionType(function.__code__, names, function.__name__)


def source_files(function: Any) -> set[str]:
    return {function.__code__.co_filename}.union(*map(source_files, _callees(function).values()))


def _callees(function: Any) -> Mapping[str, Any]:
    named = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    return {name: value for name, value in named.items() if isinstance(value, FunctionType)}
