"""Turns kernels' Python functions into LLVM IR, and leaves all optimizing to one final pass.

With `njit`, every helper is optimized and assembled on its own and again inside each caller,
which makes a first call take twice as long.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

from numba import types
from numba.core import codegen, compiler, config, typed_passes, untyped_passes
from numba.core.compiler_machinery import PassManager
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from normkit._cpu.control import inlining
from normkit._cpu.control.job_types import call_sweep


class Library(codegen.CPUCodeLibrary):
    """A Numba library that only links, and neither optimizes nor assembles."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout  # type: ignore[attr-defined]

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _Pipeline(compiler.CompilerBase):
    """A short pipeline, since control code has no closures, literals or exceptions."""

    def define_pipelines(self) -> list[PassManager]:
        manager = PassManager("control")
        for each in (
            *(untyped_passes.TranslateByteCode, untyped_passes.FixupArgs),
            *(untyped_passes.IRProcessing, typed_passes.NopythonTypeInference),
            *(
                typed_passes.IRLegalization,
                typed_passes.NativeLowering,
                typed_passes.NoPythonBackend,
            ),
        ):
            manager.add_pass(each)
        manager.finalize()
        return [manager]


@contextmanager
def _jit_enabled() -> Iterator[None]:
    """Suspends NUMBA_DISABLE_JIT, under which Numba cannot compile built-ins such as `int`."""
    settings = vars(config)
    config.reload_config()  # Otherwise the compiler would reload it, and might undo the next line.
    was_disabled, settings["DISABLE_JIT"] = settings["DISABLE_JIT"], False
    try:
        yield
    finally:
        settings["DISABLE_JIT"] = was_disabled


@functools.cache
@_jit_enabled()
def translate(function: Callable[..., Any], arguments: tuple[types.Type, ...]) -> Any:
    """Compiles a function with Numba, and returns its signature, description and library."""
    flags: Any = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.forceinline = True
    flags.no_rewrites, flags.nrt, flags.error_model = True, False, "numpy"
    contexts = cpu_target.typing_context, cpu_target.target_context
    library = Library(contexts[1].codegen(), function.__name__)
    return compiler.compile_extra(
        *contexts, function, arguments, None, flags, {}, library, _Pipeline
    )


def register_declared() -> None:
    """Tells Numba how to type and to lower each stand-in that it does not know yet."""
    while inlining.declared:
        function = inlining.declared.pop()
        match function.implementation:
            case str(symbol):
                _register_on_integers(function, symbol)
            case FunctionType() as body:
                _register_inlined(function, body)
            case sweep:
                _register(function, types.none, functools.partial(call_sweep, sweep.name))


def _register(
    function: Callable[..., Any], signature_for: Callable[..., Any], codegen: Callable[..., Any]
) -> None:
    """Registers a function's typing and lowering. Numba's `intrinsic` types calls more slowly."""

    class Typing(AbstractTemplate):
        key = staticmethod(function)

        def generic(self, arguments: Any, keywords: Any) -> Any:
            return signature_for(*map(types.unliteral, arguments))

    infer_global(function, types.Function(Typing))
    lower_builtin(function, types.VarArg(types.Any))(codegen)


def _register_inlined(function: Callable[..., Any], body: Callable[..., Any]) -> None:
    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        translated = translate(body, signature.args)
        context.add_linking_libs([translated.library])
        return context.call_internal(builder, translated.fndesc, signature, values)

    _register(function, lambda *each: translate(body, each).signature, codegen)


def _register_on_integers(function: Callable[..., Any], symbol: str) -> None:
    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if symbol == "/":
            return builder.udiv(*values)
        return builder.select(builder.icmp_signed(symbol, *values), *values)

    _register(function, lambda *_: types.int64(types.int64, types.int64), codegen)
