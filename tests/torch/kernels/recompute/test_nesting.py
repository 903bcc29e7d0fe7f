"""Programs that nest `recompute()` and other hooks keep every bit of their gradients."""

import contextlib
import random

import breadth
import pytest
import torch
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import normkit.torch.functional as F
from normkit._cpu.steps import REDUCE
from normkit.torch import recompute

pytestmark = pytest.mark.filterwarnings("ignore:recompute.. saved no memory")

# A program is a list of steps. A step is a key of this, or a pair of a region and a program.
STEPS = {
    "norm": lambda h, weight: F.group_norm(h, 2, weight, activation="silu"),
    "plain norm": lambda h, weight: F.group_norm(h, 2, weight),
    "read": lambda h, weight: h.sin(),
    "read twice": lambda h, weight: h.cos() * h,
    "read a view": lambda h, weight: h.mT.sin().mT,
    "read a cast": lambda h, weight: h.double().sin().float(),
    "read in vain": lambda h, weight: (h.tan(), h)[1],
    "shift": lambda h, weight: h + 1,
    "narrow": lambda h, weight: h[..., 1:] * weight[0] if h.shape[-1] > 2 else h,
    "change": lambda h, weight: F.group_norm(h, 2, weight).mul_(2),
    "write": lambda h, weight: clamped(F.group_norm(h, 2, weight)),
}


def clamped(y):
    y.data.clamp_(-0.5, 0.5)
    return y


def within(context):
    def run(function, h):
        with context():
            return function(h)

    return run


def regions(saving):
    return {
        "recompute": within(saving),
        "checkpoint": lambda function, h: checkpoint(function, h, use_reentrant=False),
        "reentrant": lambda function, h: checkpoint(function, h, use_reentrant=True),
        "on cpu": within(save_on_cpu),
        "copies": within(lambda: saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t)),
    }


def gradients(program, saving):
    """Of two passes over one graph."""
    torch.manual_seed(0)
    x, weight = torch.randn(2, 4, 9, requires_grad=True), torch.randn(4, requires_grad=True)

    def run(steps, h):
        for step in steps:
            if isinstance(step, str):
                h = STEPS[step](h, weight)
            else:
                h = regions(saving)[step[0]](lambda h, inner=step[1]: run(inner, h), h)
        return h

    loss = run(program, x * weight[1]).square().sum()
    loss.backward(retain_graph=True)
    loss.backward()
    return x.grad, weight.grad


def assert_same_bits(program):
    found, true = gradients(program, recompute), gradients(program, contextlib.nullcontext)
    torch.testing.assert_close(found, true, rtol=0, atol=0, msg=lambda text: f"{program}: {text}")


BLOCK = "recompute", ["read", "norm", "narrow", "norm"]
KNOWN = {
    "read outside save_on_cpu": ["shift", "read", ("on cpu", ["shift", "norm"]), "read"] * 9,
    "read outside checkpoint": ["shift", "read", ("checkpoint", ["shift", "norm"]), "read"] * 9,
    "around checkpoint around": ["norm", ("checkpoint", [BLOCK]), "read"],
    "checkpointed blocks": ["norm", *[("checkpoint", [BLOCK, BLOCK])] * 3, "read"],
}


@pytest.mark.parametrize("name", KNOWN)
def test_known_programs(name):
    assert_same_bits([("recompute", KNOWN[name])])


def test_a_result_is_dropped_by_a_later_region(launches):
    """The program holds the result throughout the reading region. The next finds it unused."""
    reading = "recompute", [("recompute", ["read"])]
    gradients([("recompute", ["norm"]), reading, ("recompute", ["shift"])], recompute)
    assert len(launches) == 1 + 2 * 2


def drawn(choose, depth=4):
    steps = []
    for _ in range(choose.randint(1, 4)):
        if depth and choose.random() < 0.4:
            region = choose.choices(list(regions(None)), [8, 5, 1, 1, 1])[0]
            steps.append((region, drawn(choose, depth - 1)))
        else:
            steps.append(choose.choices(list(STEPS), [24, 8, 16, *[4] * 7, 1])[0])
    return steps


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("seeds", [range(100), breadth.slow(range(100, 600))], ids=str)
def test_drawn_programs(seeds, launches):
    for seed in seeds:
        program = [("recompute", drawn(random.Random(seed)))]
        try:
            assert_same_bits(program)
        except RuntimeError as error:
            assert "'write'" in str(program) and "recompute()" in str(error), (program, error)
    rebuilt = [program for program in launches if not program.run.launches[0].steps & REDUCE]
    assert len(rebuilt) > len(seeds)
