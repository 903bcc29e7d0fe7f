"""Transposes a small square in registers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from normkit._cpu.simd.storage import I16
from normkit._cpu.simd.vector import I32, I64

SIDE = 8


def _transpose_square(_: Any, target: Any, target_stride: Any, source: Any, stride: Any) -> Any:
    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        vector = ir.VectorType(values[0].type.pointee, SIDE)

        def row(start: ir.Value, step: ir.Value, index: int) -> ir.Value:
            address = builder.gep(start, [builder.mul(step, I64(index))])
            return builder.bitcast(address, vector.as_pointer())

        def shuffle(pair: tuple[int, int], lanes: list[int]) -> ir.Value:
            mask = ir.Constant(ir.VectorType(I32, SIDE), lanes)
            return builder.shuffle_vector(rows[pair[0]], rows[pair[1]], mask)

        rows = [builder.load(row(values[2], values[3], i), align=1) for i in range(SIDE)]
        for size in 1, 2, 4:
            if vector.element == I16:  # Interleave pairs of rows: one instruction in 128 bits.
                upper = [lane // 2 + lane % 2 * SIDE for lane in range(SIDE)]
                halves = upper, [lane + SIDE // 2 for lane in upper]
                rows = [shuffle((i // 2, (i + SIDE) // 2), halves[i % 2]) for i in range(SIDE)]
            else:  # Swap off-diagonal blocks, so that only the last round crosses 128 bits.
                upper = [SIDE + lane - size if lane & size else lane for lane in range(SIDE)]
                halves = upper, [lane + size for lane in upper]
                rows = [shuffle((i & ~size, i | size), halves[i // size % 2]) for i in range(SIDE)]
        for index, result in enumerate(rows):
            builder.store(result, row(values[0], values[1], index), align=1)
        return context.get_dummy_value()

    return types.none(target, target_stride, source, stride), codegen


def _copy_element(_: Any, target: Any, source: Any) -> Any:
    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        builder.store(builder.load(values[1], align=1), values[0], align=1)
        return context.get_dummy_value()

    return types.none(target, source), codegen


transpose_square: Any = intrinsic(_transpose_square)
copy_element: Any = intrinsic(_copy_element)
