"""From a checked operator and its arrays' strides to a problem."""

from collections.abc import Sequence

from normkit._core import layout
from normkit._core.activations import ACTIVATIONS
from normkit._core.chain import Chain, Step, inputs_of
from normkit._core.layout import Order
from normkit._core.problem import Operand, Problem, Tape
from normkit._core.slots import ELEMENTS, FLOAT_DTYPES, Arrays, Specs
from normkit._ops.operator import Operator

_SHORTEST_RUN = 8


def lower(
    op: Operator,
    arrays: Specs,
    strides: Sequence[int],
    output_order: Order,
    output_dtype: str,
    may_keep_result: bool = True,
) -> Problem:
    """Read the input where it lies if kernels can. Otherwise it is copied, once."""
    shape, dtype, _ = arrays["x"]
    order = layout.memory_order(shape, strides)
    # If a copy is due anyway, kernels should get the side of it whose runs are not tiny.
    run = next((shape[axis] for axis in reversed(order) if shape[axis] != 1), 1)
    stays = layout.is_dense(shape, strides, order) and (
        order == output_order or run >= _SHORTEST_RUN
    )
    for candidate in (order if stays else output_order, output_order, op.readable_order(shape)):
        if (fold := op.fold(arrays, candidate)) is not None:
            break
    assert fold is not None
    kernel_strides = layout.dense_strides(shape, candidate)
    output_strides = layout.dense_strides(shape, output_order)
    if layout.same_layout(shape, kernel_strides, output_strides):
        kernel_strides = output_strides

    def operand(name: str) -> Operand:
        role, (own, own_dtype, _) = op.role(name, arrays), arrays[name]
        dense = layout.dense_strides(own, layout.contiguous_order(own))
        # Kernels read only floats, and a float64 holds any length.
        own_dtype = own_dtype if own_dtype in FLOAT_DTYPES else "float64"
        return Operand(role, own, kernel_strides if role == ELEMENTS else dense, own_dtype)

    chain = op.chain(arrays, dtype)
    inputs = {name: operand(name) for name in op.slots if name in arrays}
    results = {"y": inputs["x"]._replace(dtype=output_dtype)}
    return Problem(
        op.reduction(arrays, fold),
        fold,
        op.compute_dtype(dtype),
        chain,
        op.numbers,
        inputs,
        results | ({chain.stores: inputs["x"]} if chain.stores else {}),
        output_strides,
        op.updated(arrays),
        make_tape(op, arrays, chain, may_keep_result),
    )


def make_tape(op: Operator, arrays: Arrays, chain: Chain, may_keep_result: bool = True) -> Tape:
    """Keep no array with elements that the gradients do not depend on."""
    names = [name for name in op.slots if name in arrays]
    kept = {name: name for name in names if not op.slots[name].state}
    shared = {}
    if chain.stores:  # The sum stands for its terms, and they share its gradient.
        shared = dict.fromkeys(inputs_of(chain.before), "dx")
        kept["x"], chain = chain.stores, Chain((), chain.after)

    def adds_elements(step: Step) -> bool:
        return step.kind == "add" and op.role(step.inputs[0], arrays) == ELEMENTS

    unread = list(shared)
    match chain.after:
        case (*_, last) if adds_elements(last):
            unread += last.inputs
            shared |= {} if "lengths" in arrays else {last.inputs[0]: "dy"}
        case (*early, added, Step("activate", numbers, str(name))) if adds_elements(added):
            # The next layer keeps the result anyway.
            if (
                may_keep_result
                and ACTIVATIONS[name].keeps_sign
                and min([1, *op.numbers.values()]) > 0
            ):
                unread += added.inputs
                kept["y"] = "y"
                after = *early, added, Step("activated", ("y", *numbers), name)
                chain = Chain(chain.before, after)
    computed = [name for name in names if op.slots[name].trained and name not in ("x", *shared)]
    kept = {name: source for name, source in kept.items() if name not in unread}
    return Tape(chain, kept, tuple(computed), shared)
