"""Turns kernels' Python functions into LLVM IR, and leaves all optimizing to one final pass.

With `njit`, every helper is optimized and assembled on its own and again inside each caller,
which makes a first call take twice as long.
"""

import functools
from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils, codegen, compiler
from numba.core.registry import cpu_target
from numba.extending import intrinsic


class Library(codegen.CPUCodeLibrary):
    """Only links."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout  # type: ignore[attr-defined]

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


@functools.cache
def translate(function: Callable[..., Any], arguments: tuple[types.Type, ...]) -> Any:
    """Numba's result for these argument types: a signature, a description and a library."""
    flags: Any = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.forceinline = True
    flags.no_rewrites, flags.nrt, flags.error_model = True, False, "numpy"
    contexts = cpu_target.typing_context, cpu_target.target_context
    library = Library(contexts[1].codegen(), function.__name__)
    return compiler.compile_extra(*contexts, function, arguments, None, flags, {}, library)


def inline(function: Callable[..., Any]) -> Any:
    """Make a function callable from kernels. `__wrapped__` is the function itself."""

    def call(typing_context: Any, *arguments: Any) -> Any:
        translated = translate(function, tuple(map(types.unliteral, arguments)))

        def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            context.add_linking_libs([translated.library])
            unpacked = cgutils.unpack_tuple(builder, values[0])
            return context.call_internal(builder, translated.fndesc, translated.signature, unpacked)

        packed = types.StarArgTuple.from_types(translated.signature.args)
        return translated.signature.return_type(packed), codegen

    call.__name__ = function.__name__
    callable_from_kernels: Any = intrinsic(call)
    callable_from_kernels.__wrapped__ = function
    return callable_from_kernels
