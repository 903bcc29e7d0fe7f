"""The way from a call to Triton's launcher, under a stand-in for the driver."""

import contextlib
import random
import re

import breadth
import pytest
import stand_in
import torch
import torch.nn.functional as native
import triton
from torch._subclasses import FakeTensorMode

import normkit.torch as nk
import normkit.torch.functional as F
from normkit import _devices
from normkit._command import info
from normkit._command.bench import contenders
from normkit._gpu import instructions
from normkit._gpu.kernels import moments, rows
from normkit.torch._kernels import routes
from normkit.torch._kernels.memory import TorchMemory

pytestmark = pytest.mark.usefixtures("without_self_check")


def launched(driver, call):
    driver.launches.clear()
    call()
    return [name for name, *_ in driver.launches]


def test_launch_counts(driver):
    x, weight = torch.randn(2, 64, 80, 80, requires_grad=True), torch.ones(64, requires_grad=True)
    running, dy = (torch.zeros(64), torch.ones(64)), torch.ones_like(x)
    for call, forward, backward in [
        (lambda: F.batch_norm(x, *running, weight, training=True), 3, 2),
        (lambda: F.batch_norm(x, *running, weight), 1, 2),
        (lambda: F.group_norm(x, 4, weight), 2, 3),
        (lambda: F.layer_norm(x, 64, weight, channel_axis=1), 1, 2),
    ]:
        assert len(launched(driver, call)) == forward
        assert len(launched(driver, lambda call=call: call().backward(dy))) == forward + backward


def test_a_repeated_call_passes_addresses_and_skips_the_jit(driver, monkeypatch):
    x, weight = torch.randn(8, 64), torch.ones(64)
    F.rms_norm(x.clone(), 64, weight.clone())
    monkeypatch.setattr(triton.JITFunction, "run", None)
    y = F.rms_norm(x, 64, weight)
    _, programs, stream, source, values = driver.launches[-1]
    given = dict(zip(source.fn.arg_names, values, strict=True))
    assert (given["x"], given["y"]) == (x.data_ptr(), y.data_ptr())
    assert given["operands"][0] == (weight.data_ptr(),) and (programs, stream) == (1, 700)


def test_an_unaligned_tensor_gets_code_that_does_not_count_on_alignment(driver):
    memory = torch.randn(1 + 8 * 64)
    for start in 0, 1, 0:
        F.rms_norm(memory[start : start + 8 * 64].view(8, 64), 64)
        source = driver.launches[-1][3]
        assert bool(source.attrs.get((source.fn.arg_names.index("x"),))) == (start == 0)
    assert len(driver.loaded) == 2


def test_a_group_keeps_its_arrays_alignment_and_passes_its_true_sizes(driver):
    x, memory = torch.randn(16, 64), torch.ones(65)
    for start in 0, 1:
        F.rms_norm(x, 64, memory[start : start + 64])
        *_, source, values = driver.launches[-1]
        operands, sizes = map(source.fn.arg_names.index, ("operands", "sizes"))
        assert bool(source.attrs.get((operands, 0, 0))) == (start == 0)
        assert values[sizes] == rows.Sizes(groups=1, group_size=64, positions=16, bands=1, tiles=1)
        # Triton would fix each of these sizes in the code, or count on its being a multiple of 16.
        assert set(source.signature["sizes"]) == {"i32"}
        assert not any(hints for path, hints in source.attrs.items() if path[0] == sizes)


def test_a_kernel_that_spills_is_built_again_with_more_registers(driver):
    F.rms_norm(torch.randn(8, 64), 64)
    driver.loaded.clear()
    driver.spills.append(2)
    assert launched(driver, lambda: F.layer_norm(torch.randn(8, 64), 64)) == ["forward"]
    assert driver.loaded == ["forward", "forward"]


def test_kernels_are_loaded_and_launched_on_the_tensors_device(driver, monkeypatch):
    @contextlib.contextmanager
    def switch(memory):
        driver.device = memory.index
        yield
        seen.append(len(driver.launches))
        driver.device = 1

    seen, driver.device = [], 1
    monkeypatch.setattr(TorchMemory, "on_device", switch)
    F.rms_norm(torch.randn(8, 64), 64)
    assert seen == [1] and driver.launches[0][2] == 700


@pytest.mark.slow
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_twenty_drawn_shapes_compile_few_variants(layout, driver):
    draw = random.Random(0).randint
    for _ in range(20):
        shape = draw(1, 16), 32 * draw(1, 20), draw(7, 128), draw(7, 128)
        x = torch.empty(shape, memory_format=layout, requires_grad=True)
        weight = torch.ones(shape[1], requires_grad=True)
        y = F.batch_norm(x, torch.zeros(shape[1]), torch.ones(shape[1]), weight, training=True)
        torch.autograd.grad(y, [x, weight], x)
    assert len(driver.launches) == 20 * 5 and len(driver.loaded) <= 8


def test_the_batch_and_the_length_select_no_variant(driver):
    weight = torch.ones(64, requires_grad=True)
    for batch, side in (1, 96), (2, 97), (16, 112), (3, 129), (1, 255):
        x = torch.empty(batch, side, side, 64).movedim(-1, 1).requires_grad_()
        F.group_norm(x, 8, weight).backward(x.detach())
    assert len(driver.loaded) == 5
    for batch, length in (1, 1), (1, 7), (16, 16), (3, 1001):
        x = torch.empty(batch, length, 64, requires_grad=True)
        F.layer_norm(x, 64, weight).backward(x.detach())
    assert len(driver.loaded) == 5 + 3


@pytest.mark.parametrize("width", breadth.slow_except([768], [768, 1152, 5120]))
def test_16_bit_layer_norm_is_lean_and_loads_only_vectors(width, driver):
    x, weight = (torch.ones(shape, dtype=torch.bfloat16) for shape in ((64, width), width))
    count = contenders.instructions(lambda: F.layer_norm(x, width, weight, weight))
    # Its arithmetic alone takes 12. An H100 at full bandwidth has time for 39.
    assert 12 < count < 39
    (kernel,) = rows.forward.device_caches[0][0].values()
    assert all(".v4." in load for load in re.findall(r"ld\.global\S*", kernel.asm["ptx"]))


@pytest.mark.parametrize(
    "layout", [torch.channels_last, breadth.slow(torch.contiguous_format)], ids=str
)
def test_a_vae_decoders_16_bit_group_norm_is_lean(layout, driver):
    x = torch.empty(1, 128, 512, 512, dtype=torch.bfloat16, memory_format=layout)
    weight = x.new_ones(128)
    count = contenders.instructions(lambda: F.group_norm(x, 32, weight, weight, activation="silu"))
    assert 12 < count < 39


def test_a_windows_loop_counts_once_for_each_neighbour():
    code = ["LDG.E.128", "@!P0 BRA LBB1", "LBB0:", "LDS", "FFMA", "@P1 BRA LBB0", "LBB1:"]
    code += ["STG.E.128", "EXIT"]
    sass = "\n".join(line if line.endswith(":") else f"--\t{line};" for line in ["MOV", *code])
    assert [instructions.of_thread(sass, 1, neighbours) for neighbours in (0, 4)] == [5, 17]


def test_a_loop_counts_once_for_each_tile_and_a_rare_branch_not_at_all():
    code = ["MOV", "LBB0:", "@P0 LDG.E.128", "@!P1 BRA LBB1", "FADD", "FADD", "LBB1:"]
    code += ["STG.E.128", "@P2 BRA LBB0", "EXIT"]
    sass = "\n".join(line if line.endswith(":") else f"--\t{line};" for line in code)
    assert [instructions.of_thread(sass, trips) for trips in (1, 3)] == [6, 14]


def test_the_wait_for_a_merge_ends_in_an_assertion(driver):
    F.group_norm(torch.empty(2, 64, 80, 80), 4, torch.ones(64))
    (kernel,) = moments.apply.device_caches[0][0].values()
    assert "__assertfail" in kernel.asm["ptx"] and "did not finish" in kernel.asm["ttir"]


def no_compiler(*_):
    raise RuntimeError("Failed to find C compiler.")


@pytest.mark.parametrize(
    ("owner", "name", "value", "reason"),
    [
        (None, "launcher_cls", no_compiler, "Failed to find C compiler"),
        (None, "target", stand_in.Driver(75).target, "compute capability is 7.5"),
        (triton, "__version__", "3.4.0", "Triton is 3.4.0, expected 3.6"),
    ],
)
def test_without_kernels_pytorch_answers_and_one_warning_says_why(
    owner, name, value, reason, driver, monkeypatch
):
    def why_unsupported(x):
        return _devices.why_gpu_unsupported(TorchMemory(x.device))

    x = torch.randn(2, 4, 5)
    assert why_unsupported(x) is None and [programs for _, programs, *_ in driver.launches] == [0]
    driver.launches.clear()
    stand_in.forget()
    monkeypatch.setattr(owner or driver, name, value)
    monkeypatch.setattr(routes, "why_unsupported", why_unsupported)
    with pytest.warns(RuntimeWarning, match=reason) as warned:
        for _ in range(2):
            torch.testing.assert_close(F.group_norm(x, 2), native.group_norm(x, 2))
    assert len(warned) == 1 and not driver.launches
    assert reason.split()[-1] in nk.explain(torch.nn.GroupNorm(2, 4).eval(), x)
    monkeypatch.setattr(routes, "why_gpu_index_unsupported", lambda index: why_unsupported(x))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "A card")
    assert reason in info.describe()["GPU 0"]


def weight_norm(dim):
    def call(library, x):
        gain = x.new_ones([size if a == dim else 1 for a, size in enumerate(x.shape)])
        return (F.weight_norm if library is F else torch._weight_norm)(x, gain, dim)

    return call


CALLS = {
    "group": lambda library, x: library.group_norm(x, 2),
    "layer": lambda library, x: library.layer_norm(x, [5]),
    "rms": lambda library, x: library.rms_norm(x, [5]),
    "batch": lambda library, x: library.batch_norm(x, None, None, training=True),
    "instance": lambda library, x: library.instance_norm(x),
    "normalize": lambda library, x: library.normalize(x),
    "window": lambda library, x: library.local_response_norm(x, 3),
    "renorm": lambda library, x: (F if library is F else torch).renorm(x, 2, 0, 1),
    **{f"weight {dim}": weight_norm(dim) for dim in (0, 1, 2, -1)},
}


@pytest.mark.parametrize("device", ["cpu", "cuda", "mps"])
@pytest.mark.parametrize("name", CALLS)
def test_autocast_gives_the_installed_pytorchs_dtypes(name, device, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "__invert__", lambda mask: mask == 0)  # `~` needs a card.
    with FakeTensorMode():
        x = torch.empty(2, 4, 5, dtype=torch.bfloat16, device=device)
        torch.set_autocast_enabled(device, True)  # The context manager would look for a card.
        try:
            found, true = (CALLS[name](library, x).dtype for library in (F, native))
        finally:
            torch.set_autocast_enabled(device, False)
    assert found == true
