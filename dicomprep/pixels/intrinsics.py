"""The few machine operations that numba has no words for."""

from typing import Any

from numba import types
from numba.extending import intrinsic


def _pointer(context: Any, address: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(word)(address, word), generate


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
#: fence(): make streamed lines visible to other threads.
fence: Any = intrinsic(_fence)
