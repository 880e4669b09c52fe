"""SIMD vectors for Numba, and the CPU's version of each primitive in `cells`.

LLVM's own vectoriser shares no loads between neighbouring rows of a stencil, and gives up on a ray marcher.
"""

from __future__ import annotations

import operator
import platform
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import intrinsic, lower_builtin, models, register_model

from hpckit.apps import cells

WIDTH = 8
_HALF = WIDTH // 2
#: In each half: the even lanes of one vector, then those of another.
_EVENS = (0, 2, 8, 10, 4, 6, 12, 14)
_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
_X86 = platform.machine() in ("x86_64", "AMD64")
#: Without the instruction, a fused multiply-add is a slow call to the C library.
_FUSES = not _X86 or binding.get_host_cpu_features().get("fma", False)
#: For a kernel that only loads, stores and does arithmetic.
WIDEST = 16 if _X86 and binding.get_host_cpu_features().get("avx512f", False) else WIDTH


class Lanes(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any, width: int = WIDTH) -> None:
        self.vector = ir.VectorType(element, width)
        super().__init__(f"Lanes({element}, {width})")


@register_model(Lanes)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(manager, kind, kind.vector)


REALS, WHOLES, MASK = Lanes(_FLOAT), Lanes(_INT), Lanes(ir.IntType(1))
WIDE_REALS = Lanes(_FLOAT, WIDEST)


def _common(kinds: Sequence[Any]) -> Lanes:
    """The type of vector that these operands become."""
    lanes = (kind for kind in kinds if isinstance(kind, Lanes))
    return next(lanes, REALS if isinstance(kinds[0], types.Float) else WHOLES)


def _vectors(context: Any, builder: Any, kinds: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    """The operands, with each plain number repeated in every lane."""
    common, vectors = _common(kinds), []
    for kind, value in zip(kinds, values, strict=True):
        if not isinstance(kind, Lanes):
            number = context.cast(builder, value, kind, types.float32 if _is_real(common.vector) else types.int32)
            first = builder.insert_element(common.vector(None), number, _INT(0))
            value = _shuffle(builder, first, None, [0] * common.vector.count)
        vectors.append(value)
    return vectors


def _is_real(vector: Any) -> bool:
    return bool(vector.element == _FLOAT)


def _shuffle(builder: Any, a: Any, b: Any, order: Sequence[int]) -> Any:
    return builder.shuffle_vector(a, a if b is None else b, ir.VectorType(_INT, len(order))(list(order)))


def _llvm(builder: Any, name: str, *values: Any) -> Any:
    vector = values[0].type
    kind = ir.FunctionType(vector, [vector] * len(values))
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{vector.count}f32"), values)


def _compare(builder: Any, sign: str, a: Any, b: Any) -> Any:
    return (builder.fcmp_ordered if _is_real(a.type) else builder.icmp_signed)(sign, a, b)


def _operator(function: Any, on_reals: str, on_wholes: str = "") -> None:
    """With one name, it is a comparison."""

    @infer_global(function)
    class Typing(AbstractTemplate):  # type: ignore[misc]
        def generic(self, kinds: Any, _: Any) -> Any:
            if not any(isinstance(kind, Lanes) for kind in kinds):
                return None
            return signature(_common(kinds) if on_wholes else MASK, *kinds)

    def generate(context: Any, builder: Any, called: Any, values: Any) -> Any:
        a, b = _vectors(context, builder, called.args, values)
        if not on_wholes:
            return _compare(builder, on_reals, a, b)
        return getattr(builder, on_reals if _is_real(a.type) else on_wholes)(a, b)

    for kinds in ((Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes)):
        lower_builtin(function, *kinds)(generate)


_operator(operator.add, "fadd", "add")
_operator(operator.sub, "fsub", "sub")
_operator(operator.mul, "fmul", "mul")
_operator(operator.truediv, "fdiv", "sdiv")
_operator(operator.rshift, "ashr", "ashr")
_operator(operator.and_, "and_", "and_")
for _function, _sign in {operator.lt: "<", operator.le: "<=", operator.gt: ">", operator.ge: ">="}.items():
    _operator(_function, _sign)

#: Each primitive of `cells`, and what stands for it on a CPU.
PRIMITIVES: dict[Any, Any] = {}


def _primitive(plain: Any, result: Callable[..., Any]) -> Callable[[Any], None]:
    """`result` gives the type of the result from those of the arguments; the decorated function writes the code."""

    def register(generate: Any) -> None:
        def token() -> None:
            """Only its identity counts."""

        class Typing(AbstractTemplate):  # type: ignore[misc]
            key = token

            def generic(self, kinds: Any, _: Any) -> Any:
                return signature(result(*kinds), *kinds)

        infer_global(token, types.Function(Typing))
        lower_builtin(token, types.VarArg(types.Any))(
            lambda context, builder, called, values: generate(context, builder, called.args, values)
        )
        PRIMITIVES[plain] = token

    return register


@_primitive(cells.fma, lambda *kinds: _common(kinds))
def _fma(context: Any, builder: Any, kinds: Any, values: Any) -> Any:
    a, b, c = _vectors(context, builder, kinds, values)
    return _llvm(builder, "fma", a, b, c) if _FUSES else builder.fadd(builder.fmul(a, b), c)


@_primitive(cells.where, lambda _, *choices: _common(choices))
def _where(context: Any, builder: Any, kinds: Any, values: Any) -> Any:
    return builder.select(values[0], *_vectors(context, builder, kinds[1:], values[1:]))


@_primitive(cells.anyone, lambda _: types.boolean)
def _anyone(context: Any, builder: Any, kinds: Any, values: Any) -> Any:
    bits = ir.IntType(WIDTH)
    return builder.icmp_unsigned("!=", builder.bitcast(values[0], bits), bits(0))


@_primitive(cells.least, lambda *kinds: _common(kinds))
def _least(context: Any, builder: Any, kinds: Any, values: Any) -> Any:
    a, b = _vectors(context, builder, kinds, values)
    return builder.select(_compare(builder, "<", a, b), a, b)


@_primitive(cells.most, lambda *kinds: _common(kinds))
def _most(context: Any, builder: Any, kinds: Any, values: Any) -> Any:
    a, b = _vectors(context, builder, kinds, values)
    return builder.select(_compare(builder, ">", a, b), a, b)


@_primitive(cells.root, lambda _: REALS)
def _root(context: Any, builder: Any, kinds: Any, values: Any) -> Any:
    return _llvm(builder, "sqrt", values[0])


@_primitive(cells.whole, lambda _: WHOLES)
def _whole(context: Any, builder: Any, kinds: Any, values: Any) -> Any:
    return builder.fptosi(values[0], WHOLES.vector)


@_primitive(cells.real, lambda _: REALS)
def _real(context: Any, builder: Any, kinds: Any, values: Any) -> Any:
    return builder.sitofp(values[0], REALS.vector)


def _pointer(context: Any, builder: Any, kind: Any, array: Any, offsets: Sequence[Any], count: int) -> Any:
    """To `count` numbers from the sum of `offsets` on."""
    start = context.make_array(kind)(context, builder, array).data
    for offset in offsets:
        start = builder.gep(start, [offset], inbounds=True)
    return builder.bitcast(start, ir.VectorType(_FLOAT, count).as_pointer())


@_primitive(cells.load, lambda *_: REALS)
def _load(context: Any, builder: Any, kinds: Any, values: Any) -> Any:
    return builder.load(_pointer(context, builder, kinds[0], values[0], values[1:], WIDTH), align=4)


@_primitive(cells.load_wide, lambda *_: WIDE_REALS)
def _load_wide(context: Any, builder: Any, kinds: Any, values: Any) -> Any:
    return builder.load(_pointer(context, builder, kinds[0], values[0], values[1:], WIDEST), align=4)


def _gather(context: Any, builder: Any, kinds: Any, values: Any, count: int) -> list[Any]:
    """One plain load for each lane, then a transposition: that beats `count` gather instructions."""
    indices = (builder.zext(builder.extract_element(values[1], _INT(lane)), ir.IntType(64)) for lane in range(WIDTH))
    offsets = [
        context.cast(builder, value, kind, types.intp) for kind, value in zip(kinds[2:], values[2:], strict=True)
    ]
    pointers = (_pointer(context, builder, kinds[0], values[0], [*offsets, index], count) for index in indices)
    parts = [builder.load(pointer, align=4) for pointer in pointers]
    # x86 shuffles cheaply only within each half of a vector, so every lane goes to its own half first.
    few = _HALF // count
    rows = [
        _joined(builder, [*parts[at : at + few], *parts[_HALF + at : _HALF + at + few]]) for at in range(0, _HALF, few)
    ]
    for _ in range(count.bit_length() - 1):
        pairs = list(zip(rows[::2], rows[1::2], strict=True))
        rows = [_shuffle(builder, a, b, [lane + odd for lane in _EVENS]) for odd in (0, 1) for a, b in pairs]
    return rows


def _joined(builder: Any, parts: list[Any]) -> Any:
    while len(parts) > 1:
        both = range(2 * parts[0].type.count)
        parts = [_shuffle(builder, a, b, both) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


@_primitive(cells.pick, lambda *_: REALS)
def _pick(context: Any, builder: Any, kinds: Any, values: Any) -> Any:
    return _gather(context, builder, kinds, values, 1)[0]


@_primitive(cells.pick_two, lambda *_: types.UniTuple(REALS, 2))
def _pick_two(context: Any, builder: Any, kinds: Any, values: Any) -> Any:
    return cgutils.pack_array(builder, _gather(context, builder, kinds, values, 2))


@_primitive(cells.pick_four, lambda *_: types.UniTuple(REALS, 4))
def _pick_four(context: Any, builder: Any, kinds: Any, values: Any) -> Any:
    return cgutils.pack_array(builder, _gather(context, builder, kinds, values, 4))


@intrinsic  # type: ignore[untyped-decorator]
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """The inverse of `load` and of `load_wide`."""

    def generate(context: Any, builder: Any, called: Any, values: Any) -> None:
        place = _pointer(context, builder, array, values[0], [values[1]], vector.vector.count)
        builder.store(values[2], place, align=4)

    return types.none(array, types.intp, vector), generate


@intrinsic  # type: ignore[untyped-decorator]
def update_float_mode(_: Any, keep: Any, add: Any) -> Any:
    """Set x86's MXCSR to `old & keep | add`, and give the old value. Other processors need none of this."""

    def generate(context: Any, builder: Any, called: Any, values: Any) -> Any:
        if not _X86:
            return values[1]
        slot = cgutils.alloca_once(builder, _INT)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
        pointer = builder.bitcast(slot, cgutils.voidptr_t)
        builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.sse.stmxcsr"), [pointer])
        old = builder.load(slot)
        builder.store(builder.or_(builder.and_(old, values[0]), values[1]), slot)
        builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.sse.ldmxcsr"), [pointer])
        return old

    return types.uint32(types.uint32, types.uint32), generate
