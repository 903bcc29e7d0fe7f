"""No caller can tell a drawn program under the back end from the same program run eagerly."""

import traceback
from collections import Counter

import drawn_graphs
import pytest
import torch
from convolved import CORRECTIONS, WEIGHT_GRADIENT, choose_products, kernels
from observed_calls import differences, is_well_conditioned, observe
from torch._dynamo.exc import TorchDynamoException

import normkit.torch as nk

CHANGED = "modified by an inplace operation"
DIFFER_WITHOUT_A_LAYER = {
    54: "A map keeps an operand that eager mode does not keep, and a later graph changes it.",
    128: "Rounding moves one value across the kink of hardtanh.",
}


def observe_compiled(program, **keywords):
    torch.compiler.reset()
    return observe(torch.compile(program.function(), **keywords), program)


def backend_without_guards(graph, inputs, **keywords):
    """A guard of its own would make Dynamo capture more graphs than it does for eager mode."""
    fakes = [node.meta.get("example_value") for node in graph.graph.nodes]
    guards = next((f.fake_mode.shape_env.guards for f in fakes if hasattr(f, "fake_mode")), [])
    before = len(guards)
    run = nk.backend(graph, inputs, **keywords)
    assert not guards[before:]
    return run


@pytest.mark.parametrize("freeze", [False, True])
def test_a_slice_of_a_dynamic_size_gains_no_guard(freeze, any_region_pays):
    def function(x):
        return convolution(x)[:, :, 2:].relu()

    convolution, x = torch.nn.Conv2d(4, 4, 1), torch.randn(2, 4, 6, 7)
    settings = {"dynamic": True, "options": {"freeze": freeze}}
    with torch.no_grad():
        found = torch.compile(function, backend=backend_without_guards, **settings)(x)
        torch.testing.assert_close(found, function(x))


def is_dynamos_fault(program, found):
    """Whether capturing fails, or the captured graph differs alike when it runs as it stands.

    A captured checkpoint is only a mark, so there the back end must do better than that graph.
    """
    try:
        captured = observe_compiled(program, backend="eager")
    except Exception as error:
        return found is None and isinstance(error, TorchDynamoException)
    if found is None or "checkpoint" in program.source:
        return False
    return not any(differences(program, found, captured))


def changes_what_a_checkpoint_reads(program):
    """Then eager mode recomputes from the changed tensor, and its gradient is silently wrong."""
    direct = program.without_checkpoints()
    try:
        observe(direct.function(), direct)
    except RuntimeError as error:
        return CHANGED in str(error)
    return False


def faults(program, **options):
    true = observe(program.function(), program)
    options = {"recompute": program.recomputes, "freeze": program.freezes} | options
    try:
        found = observe_compiled(program, backend=backend_without_guards, options=options)
        sentences = list(differences(program, found, true))
    except Exception as error:
        if CHANGED in str(error) and changes_what_a_checkpoint_reads(program):
            return []
        found, sentences = None, [traceback.format_exc(limit=-4)]
    return [] if not sentences or is_dynamos_fault(program, found) else sentences


def report(seed, program, **options):
    """The program without the lines that it does not need in order to fail."""
    for index in reversed(range(len(program.lines))):
        shorter = program.without(program.lines[index])
        if is_well_conditioned(shorter) and faults(shorter, **options):
            program = shorter
    return "\n".join([f"seed {seed}, shortened:", str(program), *faults(program, **options)])


@pytest.mark.parametrize(
    "seeds",
    [
        range(10),
        *(pytest.param(range(n, n + 20), marks=pytest.mark.slow) for n in (10, 30)),
        *(pytest.param(range(n, n + 50), marks=pytest.mark.huge) for n in range(50, 1000, 50)),
    ],
    ids=lambda seeds: f"from_{seeds.start}",
)
def test_drawn_programs_do_what_they_do_eagerly(seeds, launches, any_region_pays):
    with_kernels = 0
    for seed in seeds:
        program = drawn_graphs.draw(seed)
        launches.clear()
        if faults(program):
            pytest.fail(report(seed, program), pytrace=False)
        if launches:
            with_kernels += 1
    assert with_kernels > 0.6 * len(seeds)


@pytest.mark.parametrize(
    "seeds",
    [
        pytest.param(range(8), marks=pytest.mark.slow),
        *(pytest.param(range(n, n + 50), marks=pytest.mark.huge) for n in range(8, 300, 50)),
    ],
    ids=lambda seeds: f"from_{seeds.start}",
)
def test_drawn_networks_do_what_they_do_eagerly(seeds, any_region_pays):
    """A convolution stands before each norm, so the layout pass has regions to convert."""
    for seed in seeds:
        program = drawn_graphs.draw(seed, convolves=True)
        if faults(program):
            pytest.fail(report(seed, program), pytrace=False)


@pytest.mark.parametrize(
    "seeds",
    [
        range(8),
        pytest.param(range(8, 40), marks=pytest.mark.slow),
        *(pytest.param(range(n, n + 50), marks=pytest.mark.huge) for n in range(40, 190, 50)),
    ],
    ids=lambda seeds: f"from_{seeds.start}",
)
def test_drawn_layers_train_as_they_do_eagerly(seeds, launches, any_region_pays, monkeypatch):
    """A convolution stands after each norm. Some programs leave some products to PyTorch."""
    programs_with = Counter()
    for seed in sorted(set(seeds) - set(DIFFER_WITHOUT_A_LAYER)):
        program = drawn_graphs.draw(seed, trains_layers=True)
        options = {"convolutions": "fused", "freeze": seed % 3 == 0}
        launches.clear()
        with monkeypatch.context() as patch:
            if seed % 4 == 3:
                choose_products(patch, *(seed & bit for bit in (4, 8, 16)))
            if faults(program, **options):
                pytest.fail(report(seed, program, **options), pytrace=False)
        programs_with.update(set(kernels(launches)))
    assert programs_with[WEIGHT_GRADIENT] >= 0.4 * len(seeds)
    assert programs_with[CORRECTIONS] >= 0.1 * len(seeds)
