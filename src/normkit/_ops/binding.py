"""Turns a checked operator and a front end's arrays into a call that can run."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from normkit._core.arrays import ArrayT
from normkit._core.call import Call
from normkit._core.interfaces import Device, Memory
from normkit._core.layout import Order
from normkit._core.picking import picker
from normkit._core.split_call import SplitCall
from normkit._ops.lowering import lower
from normkit._ops.operator import Operator


class OperatorCall(Call[ArrayT]):
    """A call that knows its operator. Every front end makes one when its cache has none.

    `order` and `dtype` are the result's. `strides` are the input's, if it is no longer at hand.
    """

    def __init__(
        self,
        op: Operator,
        arrays: Mapping[str, ArrayT],
        memory: Memory[ArrayT],
        device: Device[Any],
        *,
        order: Order,
        dtype: str,
        strides: Sequence[int] | None = None,
        may_keep_result: bool = True,
    ) -> None:
        specs = {name: memory.describe(array) for name, array in arrays.items()}
        strides = memory.strides(arrays["x"]) if strides is None else strides
        problem = lower(op, specs, strides, order, dtype, may_keep_result)
        super().__init__(problem, memory, device, arrays)
        self.op = op
        self.split = SplitCall(self)

    def picker_for(self, given: Iterable[str]) -> Callable[[Any], tuple[ArrayT, ...]]:
        """Returns a function that picks the inputs, in order, from arrays with these names."""
        name_by_slot = self.op.in_slots({name: name for name in given})
        return picker([name_by_slot[slot] for slot in self.problem.inputs])
