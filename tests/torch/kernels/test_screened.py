"""Whatever the back end may run channels-last or packed gives the planar result."""

import random

import breadth
import pytest
import screening
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from normkit.torch._kernels import screened

# For oneDNN's name of each instruction set: PyTorch's name of it, and the dtypes that it computes.
INSTRUCTION_SETS = {
    "AVX2": ("AVX2", ["float32"]),
    "AVX512_CORE": ("AVX512", ["float32", "bfloat16"]),
    "AVX512_CORE_BF16": ("AVX512", ["bfloat16"]),
}
PAIRS = [(name, dtype) for name, (_, dtypes) in INSTRUCTION_SETS.items() for dtype in dtypes]


def screen(python, arguments, instructions):
    if torch.backends.cpu.get_cpu_capability() not in (INSTRUCTION_SETS[instructions][0], "AVX512"):
        pytest.skip(f"this processor lacks {instructions}")
    settings = {"ONEDNN_MAX_CPU_ISA": instructions, "OMP_WAIT_POLICY": "passive"}
    return python(f"import screening; {arguments}", **settings)


@pytest.mark.parametrize(
    ("first", "count", "most_products"),
    [(0, 30, 2e8), breadth.slow(30, 300, 1e7), breadth.huge(330, 4000, 2e8)],
)
@pytest.mark.parametrize(("instructions", "dtype"), PAIRS)
def test_drawn_convolutions_agree_with_float64(
    instructions, dtype, first, count, most_products, python
):
    call = f"screening.main({first}, {count}, {dtype!r}, {most_products})"
    printed = screen(python, call, instructions)
    assert printed == f"0 of {count} convolutions are wrong"


def test_the_screen_reports_a_wrong_result_and_a_crash(python):
    printed = screen(
        python,
        """import os, torch.nn.functional as F; table = screening.convolving.CONVOLUTIONS; \\
        table['conv2d'] = lambda **given: F.conv2d(**given).flip(1); \\
        table['conv3d'] = lambda **given: os.abort(); \\
        screening.main(1, 2, 'float32', 1e6)""",
        "AVX2",
    )
    wrong, crash, total = printed.splitlines()
    assert "y is off by" in wrong and crash.endswith("it crashes or hangs")
    assert total == "2 of 2 convolutions are wrong"


def test_the_draws_reach_every_kind_and_window():
    kinds = list(screened.KINDS.values())
    seen = set()
    for seed in range(60 * len(kinds)):
        geometry = screening.draw(seed, 2e8).geometry
        windows = map(screened.Window, geometry.weight[2:], geometry.stride)
        seen |= {(seed % len(kinds), window) for window in windows}
    assert seen == {(place, window) for place, k in enumerate(kinds) for window in k.windows}


def _draw_operation(draws, sizes):
    """Returns the name and the arguments of an operation, which may be one that errs."""
    rank, choose = draws.choice([len(sizes)] * 4 + [2, 3]), draws.choice
    size = [draws.randint(1, 2 * each + 1) for each in sizes]
    mode = choose(["nearest"] * 3 + ["nearest-exact", "area", "bilinear", "bicubic", "trilinear"])
    resizing = choose([{"size": size}, {"scale_factor": choose([2, 3.0, 0.5, 2.01, 1.01, 1.5])}])
    if "linear" in mode or "cubic" in mode:
        resizing |= {"align_corners": choose([False, True]), "antialias": draws.random() < 0.2}
    width = draws.randint(1, 3)
    window = {
        "kernel_size": width,
        "stride": draws.randint(1, 3),
        "ceil_mode": choose([False, True]),
    }
    window["padding"] = draws.randint(0, width // 2)
    filling = choose(["constant", "reflect", "replicate", "circular"])
    padding = [draws.choice([-1, 0, 0, 1, 1, 2]) for _ in range(2 * rank)]
    return choose(
        [
            *[("interpolate", resizing | {"mode": mode})] * 3,
            (f"max_pool{rank}d", window | {"dilation": choose([1, 2])}),
            (f"avg_pool{rank}d", window | {"count_include_pad": choose([False, True])}),
            (f"adaptive_avg_pool{rank}d", {"output_size": choose([1, 3, 7])}),
            ("pad", {"pad": padding, "mode": filling}),
            ("pixel_shuffle", {"upscale_factor": 2}),
        ]
    )


def _value_and_gradient(name, arguments, x):
    y = getattr(F, name)(x.requires_grad_(), **arguments)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y.dtype)
    dy = dy if x.is_contiguous() else screening.channels_last(dy)
    return y, torch.autograd.grad(y, x, dy)[0]


@pytest.mark.parametrize("count", [200, breadth.slow(2000), breadth.huge(20000)])
def test_drawn_operations_do_not_depend_on_the_layout(count):
    compared = set()
    for seed in range(count):
        draws = random.Random(seed)
        torch.manual_seed(seed)
        sizes = [draws.randint(2, draws.choice([6, 12])) for _ in range(draws.choice([2, 3]))]
        sizes[0] *= draws.choice([1, 1, 12])  # PyTorch resizes large images with another kernel.
        name, arguments = _draw_operation(draws, sizes)
        if not screened.covers_operation(name, len(sizes) + 2, arguments):
            continue
        dtype = draws.choice([torch.float32, torch.bfloat16])
        shape = draws.choice([1, 2]), draws.choice([3, 4, 12, 20]), *sizes
        x = torch.randn(shape).mul(2).round().to(dtype)  # with ties for max pooling
        try:
            planar = _value_and_gradient(name, arguments, x.clone())
        except (RuntimeError, ValueError, AssertionError):
            continue  # Eager mode refuses it too.
        found = _value_and_gradient(name, arguments, screening.channels_last(x))
        for own, true in zip(found, planar, strict=True):
            scale = true.nan_to_num(0, 0, 0).abs().max().item() if true.numel() else 0
            message = f"{name}({shape}, {dtype}, {arguments})"
            tolerance = screening.TOLERANCES[dtype] * scale
            assert_close(own, true, rtol=0, atol=tolerance, equal_nan=True, msg=message)
        compared.add(name)
    assert len(compared) == 9
