"""A repeated call skips routing and planning. Whatever differs the next time must be noticed."""

import inspect
from unittest import mock

import cases
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch_cases import differentiate, function_of, leaves, to_tensor

import normkit.torch.functional as F
from normkit._core import dispatch
from normkit._core.conforming import Conformer
from normkit._cpu.program import Program
from normkit.torch._kernels import routes
from normkit.torch._kernels.memory import TorchMemory


def ours(x, weight=None, bias=None):
    return F.group_norm(x, 2, weight, bias)


def native(x, weight=None, bias=None):
    y = torch.nn.functional.group_norm(x.double(), 2)
    y = y if weight is None else y * weight[:, None]
    return (y if bias is None else y + bias[:, None]).to(x.dtype)


@pytest.fixture
def seen():
    """An input and a weight that both passes have a shortcut for."""
    torch.manual_seed(0)
    x, weight = torch.randn(2, 4, 4), torch.randn(4, requires_grad=True)
    ours(x, weight).backward(torch.ones_like(x))
    ours(x, weight.detach())
    weight.grad = None
    return x, weight


def freed(tensor):
    view = torch.cat([tensor, tensor]).detach()[len(tensor) :]
    view.untyped_storage().resize_(0)
    return view


@pytest.mark.parametrize("case", cases.ONE_PER_KERNEL, ids=str)
def test_a_second_call_takes_the_shortcut_to_the_same_bits(case, launches, monkeypatch):
    arrays, dy = case.arrays()
    tensors, function = leaves(arrays), function_of(case)
    dy = torch.empty_like(function(*tensors)).copy_(to_tensor(dy))
    first = differentiate(function, tensors, dy)
    launches.clear()
    monkeypatch.setattr(routes, "choose", mock.Mock(side_effect=AssertionError))
    assert_close(differentiate(function, tensors, dy), first, rtol=0, atol=0)
    assert len(launches) == case.launches


def test_a_second_backward_pass_looks_at_no_tensor_from_python(seen, monkeypatch):
    monkeypatch.setattr(Conformer, "conform_all", mock.Mock(side_effect=AssertionError))
    dy = torch.randn(2, 4, 4)
    assert_close(*(torch.autograd.grad(f(*seen), seen[1], dy) for f in (ours, native)))


CHANGES = {
    "strides": lambda x: x.mT,
    "shape": lambda x: x.view(1, 4, 8),
    "broadcast": lambda x: x[:1].expand(2, 4, 4),
    "negated": torch._neg_view,
    "zeros without storage": lambda x: torch._efficientzerotensor(x.shape),
    "needs a gradient": lambda x: x.requires_grad_(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_another_input_of_the_same_size(seen, change):
    x, weight = change(seen[0]), seen[1].detach()
    y = ours(x, weight)
    assert y.requires_grad == x.requires_grad
    assert_close(y, native(x.clone(), weight))


@pytest.mark.parametrize("name", ["strides", "broadcast", "negated"])
def test_another_upstream_gradient(seen, name):
    dy = CHANGES[name](torch.randn(2, 4, 4))
    assert_close(*(torch.autograd.grad(f(*seen), seen[1], dy) for f in (ours, native)))


def test_other_parameters_and_attributes(seen):
    x, weight = seen
    assert_close(ours(x, None, weight), native(x, None, weight))
    assert_close(ours(x, weight, weight), native(x, weight, weight))
    with pytest.raises(TypeError, match=r"num_groups is 2\.0"):
        F.group_norm(x, 2.0, weight)
    with pytest.raises(ValueError, match=r"weight has shape \(3,\)"):
        ours(x, weight[:3])
    with pytest.raises(TypeError, match="weight has dtype float32"):
        ours(x.double(), weight)


def test_tensors_without_data(seen, launches):
    x, weight = seen[0], seen[1].detach()
    for arguments in (freed(x), weight), (x, freed(weight)):
        with pytest.raises(RuntimeError, match="storage freed"):
            ours(*arguments)
    nested_x, nested_weight = (torch.nested.nested_tensor(list(t)) for t in (x, weight[None]))
    for arguments in (
        *((other, weight) for other in (x.to_sparse(), x.to_sparse_csr(), nested_x)),
        (x, nested_weight),
    ):
        with pytest.raises(TypeError, match="expected a dense tensor"):
            ours(*arguments)
    assert ours(x.to("meta"), weight.to("meta")).is_meta
    assert_close(ours(x, TwoTensor(weight, weight.clone())).a, native(x, weight))
    assert not launches


@pytest.mark.parametrize("damage", ["shape changed", "storage freed"])
def test_a_saved_tensor_that_changes_between_the_passes(seen, damage):
    x, weight = seen
    y = ours(x, weight)
    weight.data = torch.ones(1) if damage == "shape changed" else freed(weight)
    with pytest.raises(RuntimeError, match=damage):
        y.backward(torch.ones_like(y))


def test_modes_that_begin_later(seen, launches):
    x, weight = seen[0], seen[1].detach()
    true = native(x, weight)
    assert_close(torch.func.grad(lambda s: (ours(*seen) * s).sum())(torch.ones(())), true.sum())
    assert_close(torch.func.vmap(ours, (0, None))(x[None], weight)[0], true)
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(ours(forward_ad.make_dual(x, x), weight)).tangent is not None
    other = torch.randn_like(x)
    assert_close(make_fx(ours)(x, weight, None)(other, weight, None), native(other, weight))
    traced = torch.jit.trace(ours, (x, weight), check_trace=False)
    assert_close(traced(other, weight), native(other, weight))
    assert not launches
    with torch.no_grad():
        assert not ours(*seen).requires_grad


def test_a_cached_call_is_five_frames_deep(seen, monkeypatch):
    def launch(program, arguments):
        stacks.append([frame.function for frame in reversed(inspect.stack(0)[:5])])
        return real_launch(program, arguments)

    stacks, real_launch = [], Program.launch
    monkeypatch.setattr(Program, "launch", launch)
    ours(seen[0], seen[1].detach())
    assert stacks == [["group_norm", "dispatch", "infer", "__call__", "launch"]]


INFERENCE = {
    "plain": (lambda x: F.group_norm(x, 2), 1),
    "in place": (lambda x: F.layer_norm(x, 64, inplace=True), 0),
    "two results": (lambda x: F.add_rms_norm(x, x.cos(), 64), 2),
    "copied input": (lambda x: F.instance_norm(x[..., ::2]), 2),
    "slices": (lambda x: F.renorm(x, 2, 1, 1.0), 1),
}


@pytest.mark.parametrize(("function", "tensors"), INFERENCE.values(), ids=INFERENCE)
def test_inference_allocates_no_statistics(function, tensors, launches, monkeypatch):
    def allocator(memory, shape, strides, dtype):
        new = real_allocator(memory, shape, strides, dtype)
        return lambda: allocated.append(dtype) or new()

    allocated, real_allocator = [], TorchMemory.allocator
    monkeypatch.setattr(TorchMemory, "allocator", allocator)
    dispatch.clear()
    function(torch.randn(3, 4, 64))
    dispatch.clear()
    assert allocated == ["float32"] * tensors and len(launches) == 1


@pytest.mark.parametrize("inplace", [False, True])
def test_inference_repeats_only_the_extreme_rows_in_float64(inplace, launches):
    x = torch.randn(4096, 64)
    x[1000] *= 1e30
    true = torch.nn.functional.layer_norm(x.double(), [64]) * 3 + 1
    y = F.layer_norm(x, 64, torch.full([64], 3.0), torch.ones(64), inplace=inplace)
    assert_close(y, true.float())
    assert [program.run.compute_dtype for program in launches] == ["float32", "float64"]


def test_a_weight_that_is_a_part_of_the_input_is_read_before_it_is_overwritten():
    for aliases in False, True:
        x = torch.randn(4096, 64)
        weight = x[0] if aliases else x[0].clone()
        true = torch.nn.functional.layer_norm(x, [64], weight)
        assert_close(F.layer_norm(x, 64, weight, inplace=True), true)


def test_what_forbids_writing_in_place_is_noticed_later():
    x, weight = torch.randn(2, 4, 4), torch.randn(4, requires_grad=True)
    with torch.no_grad():
        F.group_norm(x, 2, weight, inplace=True)
    with pytest.raises(ValueError, match="weight needs a gradient"):
        F.group_norm(x, 2, weight, inplace=True)
    with torch.inference_mode():
        F.group_norm(x, 2, inplace=True)
        made_there = F.group_norm(x.clone(), 2, inplace=True)
    with torch.no_grad(), pytest.raises(ValueError, match="an inference tensor"):
        F.group_norm(made_there, 2, inplace=True)


def test_autocast_that_begins_and_ends_later():
    x = torch.randn(2, 4, 4, 4, dtype=torch.bfloat16)
    for is_on in False, True, False:
        with torch.autocast("cpu", enabled=is_on):
            assert F.local_response_norm(x, 3).dtype == (torch.float32 if is_on else x.dtype)


def test_an_inference_tensor_is_told_apart_below_autograd():
    @torch.library.custom_op("normkit_tests::overwrite", mutates_args=("x",))
    def overwrite(x: torch.Tensor) -> None:
        F.layer_norm(x, 8, inplace=True)

    with torch.inference_mode():
        made_there = torch.randn(2, 8)
    overwrite(torch.randn(2, 8))
    with pytest.raises(ValueError, match="an inference tensor"):
        overwrite(made_there)


def test_a_traced_size_serves_as_the_normalized_shape():
    x = torch.randn(3, 8)
    traced = torch.jit.trace(lambda x: F.layer_norm(x, x.shape[-1:]), x)
    assert_close(traced(x), torch.nn.functional.layer_norm(x, [8]))
