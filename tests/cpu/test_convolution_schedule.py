"""What the convolution's schedule and code promise for processors that are not here."""

import ast
import math

import breadth
import pytest
from convolution_shares import (
    LARGE,
    WIDE,
    estimate_for,
    gradient_run_for,
    private_bytes,
    run_for,
    shares_of,
)

from normkit._command.check.layers import label
from normkit._cpu.program import lay_out_tables
from normkit._devices.layer_samples import LayerSample

MIB = 1 << 20


@pytest.mark.parametrize("sample", LARGE, ids=label)
@pytest.mark.parametrize("threads", [8, 64])
def test_a_large_layer_fills_the_threads_and_none_fetches_more_than_its_share(sample, threads):
    shares = shares_of(sample, threads)
    assert shares.fill >= 0.9
    assert shares.products_per_byte >= 2.4
    assert shares.most_bytes <= 1.5 * shares_of(sample, 1).most_bytes / threads


@pytest.mark.parametrize("sample", WIDE, ids=label)
def test_a_wide_layer_shares_out_its_weights(sample):
    few, many = shares_of(sample, 8), shares_of(sample, 64)
    assert few.fill >= 0.6 and few.weights_share <= 0.5 and few.products_per_byte >= 3.5
    assert many.fill >= 0.6 and many.weights_share <= 0.25 and many.most_bytes <= few.most_bytes


@pytest.mark.parametrize("sample", LARGE + WIDE, ids=label)
def test_the_workspace_is_a_few_mib_whatever_the_size(sample):
    samples, channels, *sizes = sample.shape
    huge = sample._replace(shape=(samples, channels, *(64 * size for size in sizes)))
    assert private_bytes(sample) <= 6 * MIB and private_bytes(huge) <= 6 * MIB
    assert lay_out_tables(run_for(huge, 64)).shared_bytes <= 8 * MIB


@pytest.mark.parametrize("sample", LARGE + WIDE, ids=label)
def test_the_weights_gradient_shares_the_same_workspace_among_any_threads(sample):
    weight_bytes = 4 * math.prod(sample.shapes["weight"])
    for tiling in sample.tilings:
        runs = [gradient_run_for(sample, threads, tiling) for threads in (1, 2, 3, 8, 64, 1024)]
        shared = {lay_out_tables(run).shared_bytes for run in runs}
        assert len(shared) == 1 and max(shared) <= max(24 * MIB, 1.25 * weight_bytes)


@pytest.mark.parametrize("sample", LARGE + WIDE, ids=label)
@pytest.mark.parametrize("threads", [1, 64])
def test_the_workspace_of_the_weights_gradient_is_bounded_for_any_batch(sample, threads):
    huge = sample._replace(shape=(1024 * sample.shape[0], *sample.shape[1:]))
    for tiling in sample.tilings:
        usual, large = (
            lay_out_tables(gradient_run_for(s, threads, tiling)) for s in (sample, huge)
        )
        assert max(usual.private_bytes, large.private_bytes) <= 12 * MIB
        assert large.shared_bytes <= max(40 * MIB, 2.5 * 4 * math.prod(sample.shapes["weight"]))


@pytest.mark.parametrize(
    ("target", "products", "loads"),
    [
        ("AVX512", 96, ("vbroadcastss", "vmovups", "prefetch")),
        breadth.slow("AVX2", 48, ("vbroadcastss", "vmovups", "prefetch")),
        breadth.slow("ARM", 72, ("ldr", "ldp", "prfm")),
    ],
)
def test_the_product_is_nothing_but_loads_and_multiply_adds(python, target, products, loads):
    code = f"""
        import loop_lengths, other_targets
        other_targets.compile_for(other_targets.{target})
        from normkit._devices.layer_samples import LayerSample
        print(loop_lengths.product_loop(LayerSample((1, 192, 64, 64), 192, (3, 3))))
    """
    loop = ast.literal_eval(python(code))
    others = [line for line in loop if not line.startswith(("vfmadd", "fmla"))]
    assert len(loop) - len(others) == products
    # The rest count the loop and move its addresses. No value goes to the stack.
    assert len([line for line in others if not line.startswith(loads)]) <= 9
    assert not any("%rsp" in line or "[sp" in line for line in loop)


@pytest.mark.parametrize(("target", "is_taken"), [("AVX2", True), ("ARM", False)])
def test_the_rule_promises_a_gain_only_where_it_was_timed(python, target, is_taken):
    code = f"""
        import other_targets
        other_targets.compile_for(other_targets.{target})
        from convolution_shares import LARGE, estimate_for
        print(estimate_for(LARGE[0]).speedup > 1.1)
    """
    assert python(code) == str(is_taken)


@pytest.mark.parametrize("shape", [(1, 3, 224, 224), (1, 8, 8, 8), (1, 32, 2, 2)])
def test_the_rule_leaves_layers_that_have_little_to_save(shape):
    assert estimate_for(LayerSample(shape, shape[1], (3, 3)), keeps_filters=False).speedup < 1.1
