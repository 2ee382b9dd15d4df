"""The machine operations that numba lacks, and a type for one cache line of float32 values.

That type serves the loops that the compiler can't vectorise by itself. It is a plain LLVM vector, so it works on any
CPU. Places count values from the start of a contiguous array, and are not checked against its bounds.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, models, overload, register_model

Values = Sequence[ir.Value]
#: What defines an intrinsic: its signature, and the function that writes its code.
Definition = tuple[Signature, Callable[[BaseContext, ir.IRBuilder, Signature, Values], ir.Value | None]]
#: Inside a kernel its arguments are machine values, which no Python type describes.
Intrinsic = Callable[..., Any]
_INT = ir.IntType(32)
LINE = 16
_VECTOR = ir.VectorType(ir.FloatType(), LINE)
_QUARTER = ir.VectorType(ir.FloatType(), LINE // 4)


def _pointer(typing: Context, address: types.Type, word: types.Type) -> Definition:
    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values) -> ir.Value:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(word)(address, word), generate


def _fence(typing: Context) -> Definition:
    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values) -> None:
        builder.fence("seq_cst")

    return types.void(), generate


def _prefetch(typing: Context, address: types.Type) -> Definition:
    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values) -> None:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT, _INT, _INT])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for_reading, second_level, data = _INT(0), _INT(2), _INT(1)
        builder.call(function, [builder.inttoptr(arguments[0], cgutils.voidptr_t), for_reading, second_level, data])

    return types.void(types.int64), generate


def _wide_vectors(typing: Context) -> Definition:
    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values) -> None:
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')  # llvmlite's own `add` knows only flags

    return types.void(), generate


#: wide_vectors(): let the calling function's loops use 512 bits where the CPU has them. LLVM stops at 256.
wide_vectors: Intrinsic = intrinsic(_wide_vectors)
#: pointer(address, word): the address as a pointer to values of the type of `word`.
pointer: Intrinsic = intrinsic(_pointer)
#: prefetch(address): start loading that cache line. Any address is harmless.
prefetch: Intrinsic = intrinsic(_prefetch)
#: fence(): make streamed lines visible to other threads.
fence: Intrinsic = intrinsic(_fence)


class _Line(types.Type):
    pass


_LINE = _Line("Line")
register_model(_Line)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _address(
    context: BaseContext, builder: ir.IRBuilder, kind: types.Array, array: ir.Value, place: ir.Value
) -> ir.Value:
    first = builder.gep(context.make_array(kind)(context, builder, array).data, [place])
    return builder.bitcast(first, ir.VectorType(context.get_data_type(kind.dtype), LINE).as_pointer())


def _shuffle(builder: ir.IRBuilder, one: ir.Value, other: ir.Value, picks: list[int]) -> ir.Value:
    return builder.shuffle_vector(one, other, ir.Constant(ir.VectorType(_INT, len(picks)), picks))


def _load(typing: Context, array: types.Array, place: types.Type) -> Definition:
    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values) -> ir.Value:
        values = builder.load(_address(context, builder, array, *arguments), align=1)
        return values if array.dtype == types.float32 else builder.uitofp(values, _VECTOR)

    return _LINE(array, types.int64), generate


def _store(typing: Context, array: types.Array, place: types.Type, line: types.Type) -> Definition:
    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values) -> None:
        builder.store(arguments[2], _address(context, builder, array, *arguments[:2]), align=4)

    return types.void(array, types.int64, _LINE), generate


def _stream(typing: Context, array: types.Array, place: types.Type, line: types.Type) -> Definition:
    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values) -> None:
        store = builder.store(arguments[2], _address(context, builder, array, *arguments[:2]), align=4 * LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([_INT(1)]))

    return types.void(array, types.int64, _LINE), generate


def _repeat(typing: Context, value: types.Type) -> Definition:
    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values) -> ir.Value:
        line = builder.insert_element(_VECTOR(ir.Undefined), arguments[0], _INT(0))
        return _shuffle(builder, line, line, [0] * LINE)

    return _LINE(types.float32), generate


def _multiply_add(typing: Context, one: types.Type, other: types.Type, added: types.Type) -> Definition:
    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values) -> ir.Value:
        kind = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{LINE}f32"), arguments)

    return _LINE(_LINE, _LINE, _LINE), generate


def _clip(typing: Context, line: types.Type) -> Definition:
    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values) -> ir.Value:
        (line,) = arguments
        low = _VECTOR([0.0] * LINE)
        high = _VECTOR([1.0] * LINE)
        line = builder.select(builder.fcmp_ordered(">", line, low), line, low)
        return builder.select(builder.fcmp_ordered("<", line, high), line, high)

    return _LINE(_LINE), generate


def _transpose(
    typing: Context,
    source: types.Array,
    start: types.Type,
    stride: types.Type,
    target: types.Array,
    place: types.Type,
    step: types.Type,
) -> Definition:
    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values) -> None:
        def rows(kind: types.Array, array: ir.Value, first: ir.Value, apart: ir.Value) -> list[ir.Value]:
            places = (builder.add(first, builder.mul(apart, apart.type(row))) for row in range(LINE))
            return [_address(context, builder, kind, array, place) for place in places]

        def quarters(lines: list[ir.Value], part: int) -> ir.Value:
            """One line made of the same quarter of four. Joining loads costs a CPU less than shuffling registers."""
            parts = [
                builder.load(builder.gep(builder.bitcast(line, _QUARTER.as_pointer()), [_INT(part)]), align=4)
                for line in lines
            ]
            left, right = (_shuffle(builder, parts[i], parts[i + 1], list(range(LINE // 2))) for i in (0, 2))
            return _shuffle(builder, left, right, list(range(LINE)))

        sources = rows(source, *arguments[:3])
        targets = rows(target, *arguments[3:])
        zips = [[i // 4 * 4 + start + i % 4 // 2 + i % 2 * LINE for i in range(LINE)] for start in (0, 2)]
        for part in range(4):
            lines = [quarters(sources[row::4], part) for row in range(4)]
            for _ in range(2):  # zipping the first two with the last two, twice over, transposes each 4 x 4 block
                lines = [_shuffle(builder, lines[i], lines[i + 2], picks) for i in range(2) for picks in zips]
            for line, row in zip(lines, targets[4 * part :], strict=False):
                builder.store(line, row, align=4)

    return types.void(source, types.int64, types.int64, target, types.int64, types.int64), generate


def _define(function: Callable, instruction: str) -> None:
    def define(typing: Context, one: types.Type, other: types.Type) -> Definition:
        return _LINE(_LINE, _LINE), lambda context, builder, signature, lines: getattr(builder, instruction)(*lines)

    apply: Intrinsic = intrinsic(define)
    overload(function)(lambda one, other: (lambda one, other: apply(one, other)) if one == other == _LINE else None)


_define(operator.add, "fadd")
_define(operator.mul, "fmul")

#: load(array, place): the line that begins there, in an array of float32 or of unsigned integers.
load: Intrinsic = intrinsic(_load)
#: store(array, place, line)
store: Intrinsic = intrinsic(_store)
#: stream(array, place, line): store at an aligned address, without reading that line into the cache first.
stream: Intrinsic = intrinsic(_stream)
#: repeat(value): a line full of one value.
repeat: Intrinsic = intrinsic(_repeat)
#: multiply_add(a, b, c): a * b + c, rounded once where the CPU can. The operators always round twice.
multiply_add: Intrinsic = intrinsic(_multiply_add)
#: clip(line): to 0..1.
clip: Intrinsic = intrinsic(_clip)
#: transpose(source, place, stride, target, place, stride): copy a square of LINE rows, turning them into columns.
transpose: Intrinsic = intrinsic(_transpose)
