"""Compares drawn convolutions, run as the back end runs them, with planar ones in float64.

    python screening.py FIRST_SEED COUNT DTYPE [MOST_PRODUCTS]

It prints a line for each fault, and then a count. Cases run in forked children, since a fault may
be a crash or a hang. ONEDNN_MAX_CPU_ISA chooses among the instruction sets of the processor.
"""

import ctypes
import math
import multiprocessing
import platform
import random
import sys
from typing import NamedTuple

import torch
import torch.nn.functional as F

from normkit.torch._kernels import convolving, packed, screened

TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2}  # as shares of the largest value
SECONDS_UNTIL_HUNG = 300
M_PERTURB = -6  # With this option, glibc fills fresh memory with the complement of a low byte.


class Case(NamedTuple):
    geometry: screened.Geometry
    input_shape: tuple[int, ...]
    output_padding: tuple[int, ...]
    has_bias: bool
    threads: int
    packed_for: tuple[int, ...]  # the shape of an earlier input, whose packed weight is unpacked


def _between(draws, least, most):
    """Each octave is as likely as any other."""
    return int(math.exp(draws.uniform(math.log(least), math.log(most + 1))))


def _draw_geometry(draws, kind):
    rank, windows = draws.choice(kind.ranks), list(kind.windows)
    is_square = draws.random() < 0.7
    windows = [draws.choice(windows)] * rank if is_square else draws.choices(windows, k=rank)
    most = 512 if kind.grouping != "grouped" else 128
    inputs, outputs = (
        multiple * _between(draws, 1, most // multiple)
        for multiple in draws.choices([kind.channel_multiple, 16], [3, 1], k=2)
    )
    groups = _between(draws, 2, 32) if kind.grouping == "grouped" else 1
    if kind.grouping == "depthwise":
        groups, inputs, outputs = inputs, 1, 1
    is_dilated = draws.random() < 0.25
    dilation = [_between(draws, 1, screened.MOST_DILATION) if is_dilated else 1 for _ in windows]
    padding = [step * (window.size - 1) // 2 for step, window in zip(dilation, windows)]  # noqa: B905
    if draws.random() < 0.4:
        padding = [draws.randint(0, most) for most in padding]
    sizes, strides = zip(*windows, strict=True)
    weight = outputs * groups, inputs, *sizes
    return screened.geometry_of(weight, groups, kind.is_transposed, strides, padding, dilation)


def _draw_input_shape(draws, geometry):
    rank = len(geometry.stride)
    channels = geometry.weight[0 if geometry.is_transposed else 1] * geometry.groups
    sizes = [_between(draws, 1, {1: 8192, 2: 256, 3: 64}[rank]) for _ in range(rank)]
    if draws.random() < 0.3:
        sizes = [sizes[0]] * rank
    elif draws.random() < 0.4:  # Most faults have had an axis about as long as the filter.
        axis = draws.randrange(rank)
        sizes[axis] = geometry.weight[2 + axis] + draws.randint(0, 2 * geometry.stride[axis])
    return _between(draws, 1, draws.choice([4, 32, 256])), channels, *sizes


def _cost(geometry, input_shape):
    """In products. Drawing and comparing an element takes about as long as a hundred."""
    positions = input_shape[0] * math.prod(input_shape[2:])
    if not geometry.is_transposed:
        positions /= math.prod(geometry.stride)
    elements = math.prod(input_shape) + positions * geometry.weight[0] + math.prod(geometry.weight)
    return positions * math.prod(geometry.weight) + 100 * elements


def draw(seed, most_products):
    """Returns a case that the rule lets through. The seeds take turns with the kinds."""
    draws, kinds = random.Random(seed), list(screened.KINDS.values())
    while True:
        geometry = _draw_geometry(draws, kinds[seed % len(kinds)])
        shape, other = (_draw_input_shape(draws, geometry) for _ in range(2))
        if screened.covers(geometry, shape) and _cost(geometry, shape) <= most_products:
            break
    return Case(
        geometry,
        shape,
        output_padding=tuple(draws.randrange(stride) for stride in geometry.stride),
        has_bias=draws.random() < 0.7,
        threads=draws.choice([1, 2, 2, 3, 4, 8, 16]),
        packed_for=other if screened.covers(geometry, other) else shape,
    )


def channels_last(tensor):
    """Returns a channels-last copy, whose axes of size 1 say so too."""
    order = (0, *range(2, tensor.ndim), 1)
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype).copy_(tensor)


def _passes(case, is_planar, tensors, dy):
    """Returns the result, its gradients, and for some cases a second derivative."""
    geometry = case.geometry
    name = f"conv{'_transpose' * geometry.is_transposed}{len(geometry.stride)}d"
    convolve = getattr(F, name) if is_planar else convolving.CONVOLUTIONS[name]
    settings = {n: getattr(geometry, n) for n in ("stride", "padding", "dilation", "groups")}
    if geometry.is_transposed:
        settings["output_padding"] = case.output_padding
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in tensors.items()}
    y = convolve(**leaves, **settings)
    dy, has_second = dy(y).requires_grad_(), case.threads == 3
    first = torch.autograd.grad(y, list(leaves.values()), dy, create_graph=has_second)
    found = {"y": y} | {f"d{name}": each for name, each in zip(leaves, first, strict=True)}
    if has_second:
        inputs = {"input": leaves["input"], "weight": leaves["weight"], "dy": dy}
        seeds = tensors["input"], tensors["weight"]
        second = torch.autograd.grad(first[:2], list(inputs.values()), seeds)
        found |= {f"dd{name}": each for name, each in zip(inputs, second, strict=True)}
    return {name: each.detach() for name, each in found.items()}


def _frozen(case, tensors, shortcut):
    """Returns the packed convolution's result, alone and with each way to add a shortcut."""
    layer = packed.pack(tensors["weight"], tensors.get("bias"), case.geometry)
    x = tensors["input"]
    layer.weight.for_input(torch.empty(case.packed_for, device="meta"))
    return {
        "packed": packed.packed_convolution(x, layer),
        "packed sum": packed.packed_convolution(x, layer, shortcut),
        "packed sum in place": packed.packed_convolution_into(x, layer, channels_last(shortcut)),
    }


def faults(case, dtype):
    """Returns a sentence for each result that is wrong."""
    torch.manual_seed(0)
    geometry = case.geometry
    shapes = {"input": case.input_shape, "weight": geometry.weight}
    if case.has_bias:
        shapes["bias"] = (geometry.weight[1 if geometry.is_transposed else 0],)
    tensors = {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()}
    wide = {name: tensor.double() for name, tensor in tensors.items()}
    planar, drawn = dict(tensors), []
    tensors["input"] = channels_last(tensors["input"])

    def draw_dy(y):
        drawn.append((torch.randn(y.shape) + 0.25).to(dtype))  # The bias's gradient cannot cancel.
        return drawn[0].double()

    torch.set_num_threads(1)
    true = _passes(case, True, wide, draw_dy)
    torch.set_num_threads(case.threads)
    found = _passes(case, False, tensors, lambda y: channels_last(drawn[0]))
    if len(geometry.stride) > 1 and not geometry.is_transposed and packed.is_available(dtype):
        found |= _frozen(case, tensors, channels_last(drawn[0]))
        true["packed"] = true["y"]
        true["packed sum"] = true["packed sum in place"] = true["y"] + drawn[0]
    wrong = _errors(found, true)
    if wrong:  # A fault that eager mode has too does not come from the layout.
        in_eager_mode = _errors(_passes(case, True, planar, lambda y: drawn[0].clone()), true)
        wrong = {name: error for name, error in wrong.items() if name not in in_eager_mode}
    return [f"{name} is off by {error:.2g}" for name, error in wrong.items()]


def _errors(found, true):
    """Returns those that are over the tolerance, by name."""
    errors = {}
    for name, result in found.items():
        error = (result - true[name]).abs().max() / true[name].abs().max().clamp(min=1)
        if not error <= TOLERANCES[result.dtype]:
            errors[name] = error
    return errors


def _serve(cases, dtype, pipe):
    if platform.libc_ver()[0] == "glibc":
        # Fresh memory then holds NaNs, so a kernel shows if it reads what it has not written.
        ctypes.CDLL(None).mallopt(M_PERTURB, 0x100)
    for case in cases:
        try:
            pipe.send(faults(case, dtype))
        except RuntimeError as error:
            pipe.send([f"it raises {str(error)[:200]!r}"])


def screen(cases, dtype):
    """Yields each case with its faults. A child that dies or hangs is followed by another."""
    forking, done = multiprocessing.get_context("fork"), 0
    while done < len(cases):
        reader, writer = forking.Pipe(duplex=False)
        child = forking.Process(target=_serve, args=(cases[done:], dtype, writer))
        child.start()
        writer.close()
        for case in cases[done:]:
            done += 1
            try:
                if not reader.poll(SECONDS_UNTIL_HUNG):
                    raise EOFError
                yield case, reader.recv()
            except EOFError:
                yield case, ["it crashes or hangs"]
                break
        child.kill()
        child.join()


def main(first, count, dtype, most_products="2e8"):
    seeds = range(int(first), int(first) + int(count))
    cases = [draw(seed, float(most_products)) for seed in seeds]
    wrong = 0
    for seed, (case, found) in zip(seeds, screen(cases, getattr(torch, dtype)), strict=True):
        if found:
            wrong += 1
            print(f"seed {seed}: {case}: {'; '.join(found)}", flush=True)
    print(f"{wrong} of {len(cases)} convolutions are wrong")


if __name__ == "__main__":
    main(*sys.argv[1:])
