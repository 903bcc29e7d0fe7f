"""What each rank checks. `test_distributed.py` starts the processes."""

import contextlib
import copy
import datetime
import itertools
import math
import os
import weakref
from unittest import mock

import cases
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from cases import assert_accurate
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.testing import assert_close
from torch_cases import differentiate, expected, function_of, to_array, to_tensor

import normkit.torch as nk
import normkit.torch.functional as F
from normkit._cpu.program import Program
from normkit.torch._kernels import routes


@contextlib.contextmanager
def traffic():
    """The elements in each collective, and the kernel calls. A dispatch mode would reroute."""
    sizes = []
    with (
        torch.profiler.profile(record_shapes=True, acc_events=True) as profile,
        mock.patch.object(Program, "launch", autospec=True, side_effect=Program.launch) as kernels,
    ):
        yield sizes, kernels
    events = (event for event in profile.events() if event.name.startswith("gloo:"))
    sizes += [sum(map(math.prod, event.input_shapes)) for event in events]


def strip(tensor, axis):
    """Uneven, and with three ranks the middle one is empty."""
    cuts = [2] * (dist.get_world_size() - 1)
    return tensor.tensor_split(cuts, axis)[dist.get_rank()]


def check_sharded_group_norm():
    for backend, case in [
        (None, cases.group_norm((2, 6, 7, 5), 3, mean=1e4)),
        (None, cases.group_norm((2, 12, 3, 1), 2, "silu", channels_last=True, modulated=True)),
        (None, cases.group_norm((1, 4, 300, 301), 2, mean=1e4)),
        (None, cases.group_norm((2, 6, 7, 5), 3, "relu", extras=("offset",))),
        ("framework", cases.group_norm((2, 6, 7, 5), 3, "silu", mean=1e4)),
    ]:
        arrays, dy = case.arrays()
        x, *parameters = map(to_tensor, arrays)
        leaves = [tensor.requires_grad_() for tensor in (strip(x, 2), *parameters)]
        sharded = case._replace(attributes=case.attributes | {"process_group": dist.group.WORLD})
        with traffic() as (sizes, kernels), mock.patch.object(routes, "BACKEND", backend):
            found = differentiate(function_of(sharded), leaves, strip(to_tensor(dy), 2))
        true = expected(case, arrays, dy)
        for local, whole in zip(found[:2], true, strict=False):
            placed = torch.from_numpy(whole).clone()
            strip(placed, 2).copy_(local.detach())
            assert_accurate([placed.numpy()], [whole])
        for gradient in found[2:]:
            dist.all_reduce(gradient)
        assert_accurate(map(to_array, found[2:]), true[2:])
        values = 2 * case.shape[0] * case.attributes["num_groups"]
        assert sizes == [1 + values, values]
        if not backend:
            assert kernels.call_count == (5 if leaves[0].numel() else 1)


def check_inputs_are_freed_by_the_backward_pass():
    hidden = torch.randn(2, 4, 3, requires_grad=True) * 2
    y, watcher = F.group_norm(hidden, 2, process_group=dist.group.WORLD), weakref.ref(hidden)
    del hidden
    y.sum().backward()
    assert watcher() is None


def falling_back(ranks):
    """These ranks have no kernels."""
    return mock.patch.object(routes, "BACKEND", "framework" if dist.get_rank() in ranks else None)


def assert_shard_matches(sharded, whole, tensors, trained, axis, cut, fallbacks):
    """`sharded` on this rank's part of `tensors["x"]` against `whole`, with the same collectives.

    The first rank has `cut` elements along `axis`, and the last has the rest.
    """

    def own(tensor):
        return tensor.tensor_split([cut] * (dist.get_world_size() - 1), axis)[dist.get_rank()]

    def run(function, part):
        local = {n: part(t) if t.ndim == dy.ndim else t for n, t in tensors.items()}
        local = {n: t.clone().requires_grad_(n in trained) for n, t in local.items()}
        y = function(**local).mul_(2)  # The result may be changed in place.
        leaves = [local[name] for name in trained]
        return [y, *(torch.autograd.grad(y, leaves, part(dy)) if trained else ())]

    dy = torch.randn_like(tensors["x"])
    with falling_back(fallbacks), traffic() as (sizes, kernels):
        found = run(sharded, own)
    has_kernels = dist.get_rank() not in fallbacks
    assert kernels.called == has_kernels
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, sizes)
    assert everyones == [sizes] * len(everyones) and len(sizes) == 1 + bool(trained)
    for local, true in zip(found, run(whole, lambda tensor: tensor), strict=True):
        if true.ndim == dy.ndim:
            assert_close(local, own(true))
        else:
            dist.all_reduce(local)
            assert_close(local, true)


def check_group_norm_on_ranks_that_differ_in_their_route():
    torch.manual_seed(0)
    shapes = {"x": (2, 6, 7), "weight": (6,), "bias": (6,), "offset": (2, 6), "shortcut": (2, 6, 7)}
    tensors = {name: torch.randn(shape, dtype=torch.float64) for name, shape in shapes.items()}

    def whole(x, weight, bias, offset, shortcut):
        return nn.functional.silu(
            torch.group_norm(x + offset[..., None], 3, weight, bias) + shortcut
        )

    def sharded(x, **others):
        return F.group_norm(x, 3, **others, activation="silu", process_group=dist.group.WORLD)

    for fallbacks, cut, trained in itertools.product(
        [{0}, {1, 2}], [0, 2], [list(tensors), ["x"], ["bias"], ["offset"], ["shortcut"], []]
    ):
        assert_shard_matches(sharded, whole, tensors, trained, 2, cut, fallbacks)


def check_images_without_samples_or_channels_on_ranks_that_differ_in_their_route():
    def sharded(x):
        return F.group_norm(x, 2, process_group=dist.group.WORLD)

    for shape in (0, 6, 7), (2, 0, 7):
        x = strip(torch.ones(shape), 2).requires_grad_()
        with falling_back({0}), traffic() as (sizes, _):
            found = differentiate(sharded, [x], torch.ones_like(x))
        assert [tensor.shape for tensor in found] == [x.shape] * 2 and sizes == [1, 0]


def check_sync_batch_norm_on_ranks_that_differ_in_their_route():
    torch.manual_seed(0)
    shapes = {"x": (5, 4, 3), "weight": (4,), "bias": (4,)}
    tensors = {name: torch.randn(shape, dtype=torch.float64) for name, shape in shapes.items()}

    def calling(module):
        return lambda x, **parameters: torch.func.functional_call(module, parameters, x)

    for fallbacks, cut, trained in itertools.product(
        [{0}, {1, 2}], [0, 1], [list(tensors), ["x"], ["weight"], []]
    ):
        ours, native = nk.SyncBatchNorm(4).double(), nn.BatchNorm1d(4).double()
        assert_shard_matches(calling(ours), calling(native), tensors, trained, 0, cut, fallbacks)
        assert_close(ours.state_dict(), native.state_dict())


def check_argument_errors_come_before_any_collective():
    x, world = torch.ones(2, 6, 3), dist.group.WORLD
    with traffic() as (sizes, _):
        with pytest.raises(ValueError, match="num_groups is 4"):
            F.group_norm(x, 4, process_group=world)
        with pytest.raises(TypeError, match="process_group is 'world', expected"):
            F.group_norm(x, 2, process_group="world")
        with pytest.raises(ValueError, match="lengths is given"):
            F.group_norm(x, 2, process_group=world, lengths=[1, 2])
        with pytest.raises(ValueError, match="running_mean has shape"):
            nk.SyncBatchNorm(5, affine=False)(x)
    assert not sizes


def check_dtensors(fallbacks=()):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    group_norm = cases.group_norm((4, 12, 5, 3), 6, "silu", modulated=True)
    # The axis that is sharded, that of the parameters, and the elements in the largest collective.
    for case, axis, own_axis, most in [
        (group_norm, 0, None, 0),
        (group_norm, 1, None, 0),
        (cases.group_norm((4, 12, 5, 3), 6), 1, 0, 0),
        (group_norm, 2, None, 49),
        (cases.group_norm((4, 12, 5, 3), 6, "relu", extras=("offset", "shortcut")), 2, None, 720),
        (cases.group_norm((2, 6, 4), 1), 1, None, 48),
        (cases.group_norm((2, 5, 9), 5), 1, None, 0),
        (cases.instance_norm((2, 3, 40)), 2, None, 13),
        (cases.batch_norm((5, 3, 40)), 0, None, 7),
        (cases.weight_norm((7, 60), 0), 0, 0, 0),
        (cases.weight_norm((7, 60), 0), 0, None, 0),
        (cases.weight_norm((7, 60), 0), 1, None, 7),
        (cases.weight_norm((7, 60), None), 0, None, 1),
        (cases.renorm((7, 60), 2, 0), 0, None, 0),
        (cases.renorm((7, 2), math.inf, 0), 1, None, 7),
        (cases.renorm((7, 60), 2, 0), 1, None, 7),
    ]:
        arrays, dy = case.arrays()
        x, upstream = (
            distribute_tensor(to_tensor(a), mesh, [Shard(axis)]) for a in (arrays[0], dy)
        )
        placement = Replicate() if own_axis is None else Shard(own_axis)
        leaves = x, *(distribute_tensor(to_tensor(a), mesh, [placement]) for a in arrays[1:])
        with falling_back(fallbacks), traffic() as (sizes, kernels):
            found = differentiate(function_of(case), [t.requires_grad_() for t in leaves], upstream)
        assert_accurate([to_array(t.full_tensor()) for t in found], expected(case, arrays, dy))
        assert max(sizes, default=0) <= most, (case, axis, sizes)
        uses_formula = (most and "axis" in case.attributes) or dist.get_rank() in fallbacks
        assert kernels.called or uses_formula or not x.to_local().numel()


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 6, 1)),
        *(nn.GroupNorm(2, 6), nn.SiLU(), nn.Conv1d(6, 6, 1), nn.LayerNorm(5)),
    )


def losses(model, x, is_parallel):
    optimizer, found = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(3):
        optimizer.zero_grad()
        loss = (
            model(x.chunk(dist.get_world_size())[dist.get_rank()] if is_parallel else x)
            .sin()
            .mean()
        )
        loss.backward()
        optimizer.step()
        found.append(loss.detach())
        if is_parallel:
            dist.all_reduce(found[-1].div_(dist.get_world_size()))
    return found


def check_data_parallel(folder):
    native = network()
    x = torch.randn(6, 3, 5)
    true = losses(native, x, False)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))

    def shard(model):
        fully_shard(model[1], mesh=mesh)
        return fully_shard(model, mesh=mesh)

    for name, model in [
        ("ddp", nn.parallel.DistributedDataParallel(nk.patch(network()))),
        ("patched, then sharded", shard(nk.patch(network()))),
        ("sharded, then patched", nk.patch(shard(network()))),
    ]:
        with traffic() as (_, kernels):
            assert_close(losses(model, x, True), true)
        assert kernels.call_count == 18
        checkpoint.save(get_model_state_dict(model), checkpoint_id=folder / name)
        unpatched = network()
        checkpoint.load(unpatched.state_dict(), checkpoint_id=folder / name)
        assert_close(unpatched.state_dict(), native.state_dict())


def check_sync_batch_norm():
    torch.manual_seed(0)
    native = nn.Sequential(nn.Conv1d(3, 4, 1, bias=False), nn.BatchNorm1d(4), nn.SiLU())
    model = nk.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(native))
    x = torch.randn(6, 3, 5) + torch.arange(6)[:, None, None]
    assert_close(
        losses(nn.parallel.DistributedDataParallel(model), x, True), losses(native, x, False)
    )
    assert_close(model.state_dict(), native.state_dict())

    x, dy = torch.randn(2, 3, 4)  # The last rank holds one sample.
    for norm in nk.SyncBatchNorm(4), nk.patch(nn.SyncBatchNorm(4)):
        native = nn.BatchNorm1d(4)
        true = differentiate(native, [x.clone().requires_grad_()], dy)
        with traffic() as (sizes, _):
            found = differentiate(norm, [strip(x, 0).requires_grad_()], strip(dy, 0))
        assert_close(found, [strip(tensor, 0) for tensor in true], rtol=1e-4, atol=1e-5)
        assert_close(norm.state_dict(), native.state_dict())
        assert sizes == [9, 8]
        with torch.profiler.profile(acc_events=True) as profile:
            differentiate(norm, [strip(x, 0).requires_grad_()], strip(dy, 0))
        arithmetic = {"aten::mul", "aten::add", "aten::sum", "aten::where", "aten::sub"}
        assert not arithmetic & {event.name for event in profile.events()}


def main(rank, count, folder):
    torch.set_num_threads(1)
    store = (folder / "store").as_uri()
    # A collective that one rank skips would otherwise hold the others for half an hour.
    timeout = datetime.timedelta(minutes=3)
    dist.init_process_group("gloo", store, timeout, world_size=count, rank=rank)
    check_argument_errors_come_before_any_collective()
    check_sharded_group_norm()
    for fallbacks in (), {0}:
        with falling_back(fallbacks):
            check_inputs_are_freed_by_the_backward_pass()
    check_group_norm_on_ranks_that_differ_in_their_route()
    check_images_without_samples_or_channels_on_ranks_that_differ_in_their_route()
    check_sync_batch_norm_on_ranks_that_differ_in_their_route()
    check_sync_batch_norm()
    check_dtensors()
    check_dtensors(fallbacks={0})
    check_data_parallel(folder)
    dist.destroy_process_group()
    (folder / f"passed{rank}").touch()
    # While Python shuts down, PyTorch's threads for gloo at times abort the process.
    os._exit(0)
