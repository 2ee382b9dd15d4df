"""The few machine operations that numba has no words for."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

Values = Sequence[ir.Value]
#: What defines an intrinsic: its signature, and the function that writes its code.
Definition = tuple[Signature, Callable[[BaseContext, ir.IRBuilder, Signature, Values], ir.Value | None]]
#: Inside a kernel its arguments are machine values, which no Python type describes.
Intrinsic = Callable[..., Any]
_INT = ir.IntType(32)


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
