"""Defines the Numba types of a job and of the pointers in it, and how a sweep is called."""

import operator
from collections.abc import Mapping
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import (
    lower_builtin,
    lower_getattr_generic,
    models,
    register_model,
    type_callable,
)

from normkit._cpu.layout import Field
from normkit._cpu.simd.frame import SWEEP, WORDS, read_field
from normkit._cpu.simd.storage import STORED_AS
from normkit._cpu.simd.vector import F64

# These members of a job bound the thread's share of the tasks.
_SHARE = "first_task", "end_task"


class PointerType(types.Type):
    def __init__(self, dtype: str) -> None:
        self.stored = dtype
        super().__init__(f"Pointer[{dtype}]")


class JobType(types.Type):
    def __init__(self, fields: Mapping[str, Field], name: str) -> None:
        self.fields = fields
        super().__init__(name)


@register_model(PointerType)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, pointer: PointerType) -> None:
        super().__init__(manager, pointer, STORED_AS[pointer.stored].as_pointer())


@register_model(JobType)
class _JobModel(models.StructModel):
    def __init__(self, manager: Any, job: JobType) -> None:
        numbers = [(name, types.int64) for name in ("thread", *_SHARE)]
        super().__init__(manager, job, [("arguments", types.CPointer(types.int64)), *numbers])


@infer_getattr
class _JobAttributes(AttributeTemplate):
    key = JobType

    def generic_resolve(self, job: JobType, name: str) -> types.Type:  # type: ignore[override]
        if name in _SHARE:
            return types.int64
        field = job.fields[name]
        return {"int": types.int64, "float": types.float64}.get(field.kind) or PointerType(
            field.dtype
        )


@lower_getattr_generic(JobType)
def _read_attribute(_: Any, builder: ir.IRBuilder, job: JobType, value: Any, name: str) -> Any:
    arguments, thread, *share = cgutils.unpack_tuple(builder, value)
    if name in _SHARE:
        return share[_SHARE.index(name)]
    return read_field(builder, arguments, thread, job.fields[name])


def _on_pointers(result: types.Type | None) -> Any:
    return lambda _: (
        lambda pointer, index: (result or pointer) if isinstance(pointer, PointerType) else None
    )


type_callable(operator.add)(_on_pointers(None))
type_callable(operator.getitem)(_on_pointers(types.float64))


@type_callable(operator.setitem)
def _type_write(_: Any) -> Any:
    return lambda pointer, index, value: types.none if isinstance(pointer, PointerType) else None


@type_callable(bool)
def _type_is_present(_: Any) -> Any:
    return lambda pointer: types.boolean if isinstance(pointer, PointerType) else None


@lower_builtin(operator.add, PointerType, types.Integer)
def _advance(_: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
    return builder.gep(args[0], [args[1]])


@lower_builtin(operator.getitem, PointerType, types.Integer)
def _read(_: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
    return builder.fpext(builder.load(builder.gep(args[0], [args[1]]), align=1), F64)


@lower_builtin(operator.setitem, PointerType, types.Integer, types.Float)
def _write(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
    value = builder.fptrunc(args[2], STORED_AS[signature.args[0].stored])
    builder.store(value, builder.gep(args[0], [args[1]]), align=1)
    return context.get_dummy_value()


@lower_builtin(bool, PointerType)
def _is_present(_: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
    return cgutils.is_not_null(builder, args[0])


def call_sweep(name: str, context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
    job = cgutils.unpack_tuple(builder, values[0])[:2]
    address = read_field(builder, job[0], job[1], signature.args[0].fields[name])
    with builder.if_then(cgutils.is_not_null(builder, address)):
        packed = cgutils.make_anonymous_struct(builder, values[1:])
        site = builder.bitcast(cgutils.alloca_once_value(builder, packed), WORDS)
        builder.call(builder.inttoptr(address, SWEEP.as_pointer()), [*job, site])
    return context.get_dummy_value()
