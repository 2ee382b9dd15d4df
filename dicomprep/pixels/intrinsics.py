"""The few machine operations that numba has no words for."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

LINE = 16  # float32 values in a cache line


def _pointer(context: Any, address: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(word)(address, word), generate


def _stream_line(context: Any, target: Any, source: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        to, of = (builder.inttoptr(address, ir.VectorType(ir.FloatType(), LINE).as_pointer()) for address in arguments)
        store = builder.store(builder.load(of, align=4), to, align=4 * LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return types.void(target, source), generate


def _fence(context: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), generate


def _wide_vectors(context: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')  # llvmlite's own `add` knows only flags

    return types.void(), generate


#: wide_vectors(): let the calling function's loops use 512 bits where the CPU has them. LLVM stops at 256.
wide_vectors: Any = intrinsic(_wide_vectors)
#: pointer(address, word): the address as a pointer to values of the type of `word`.
pointer: Any = intrinsic(_pointer)
#: stream_line(target, source): copy one line to an aligned address, without reading that line into the cache first.
stream_line: Any = intrinsic(_stream_line)
#: fence(): make streamed lines visible to other threads.
fence: Any = intrinsic(_fence)
