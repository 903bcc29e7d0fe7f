"""PyTorch's and ONNX's own test cases, from the installed packages."""

import importlib

import breadth
import numpy as np
import pytest
import torch
from cases import BOUNDS, ROUNDING
from onnx import helper
from onnx.backend.test.case import node
from torch.testing._internal.common_methods_invocations import op_db

import normkit.numpy as nk
import normkit.torch.functional as F

OP_INFOS = {
    name: info
    for info in op_db
    if (name := info.name.removeprefix("nn.functional.")) in F.__all__
    and not info.variant_test_name
}


def run(function, sample, dtype):
    """The result, the gradients and any running statistics, from copies in `dtype`."""
    tensors = []

    def copy(value):
        if not isinstance(value, torch.Tensor):
            return value
        tensors.append(value.detach().to(dtype, copy=True).requires_grad_(value.requires_grad))
        return tensors[-1]

    arguments = [copy(value) for value in (sample.input, *sample.args)]
    y = function(*arguments, **{name: copy(value) for name, value in sample.kwargs.items()})
    dy = torch.arange(y.numel()).remainder(7).sub(2).reshape(y.shape).to(dtype)
    leaves = [tensor for tensor in tensors if tensor.requires_grad]
    gradients = torch.autograd.grad(y, leaves, dy, materialize_grads=True)
    return [y, *gradients, *(tensor for tensor in tensors if not tensor.requires_grad)]


def test_every_operator_with_an_op_info_is_found():
    assert len(OP_INFOS) == 8


@pytest.mark.parametrize("name", OP_INFOS)
@pytest.mark.parametrize("dtype_name", breadth.slow_except(["float32"], BOUNDS))
def test_op_info_samples(name, dtype_name, launches):
    info, dtype = OP_INFOS[name], getattr(torch, dtype_name)
    samples = list(info.reference_inputs("cpu", dtype, requires_grad=True))  # includes the samples
    for sample in samples:
        found, true = run(getattr(F, name), sample, dtype), run(info.op, sample, torch.float64)
        if sample.input.numel() == 0:  # PyTorch leaves some of these gradients unwritten.
            assert [t.shape for t in found] == [t.shape for t in true] and not found[1].any()
            continue
        # Where a gradient cancels to nothing, the terms that cancel set the scale of its error.
        scale = max(tensor.nan_to_num().abs().max().item() for tensor in true)
        for ours, exact in zip(found, true, strict=True):
            bounds = {"rtol": ROUNDING.get(dtype_name, 0), "atol": BOUNDS[dtype_name] * scale}
            torch.testing.assert_close(ours.double(), exact, equal_nan=True, **bounds)
            assert ours.dtype == dtype
    assert launches


@pytest.mark.parametrize("name", [name for name in OP_INFOS if OP_INFOS[name].error_inputs_func])
def test_op_info_errors(name):
    refused = 0
    for error in OP_INFOS[name].error_inputs("cpu"):
        sample = error.sample_input
        if name == "renorm" and sample.input.ndim == 1:  # normkit clips a vector's elements.
            continue
        if name == "group_norm" and sample.input.numel() == 0:
            # PyTorch refuses these from 2.14. normkit takes them, since a shard may be empty.
            assert F.group_norm(sample.input, *sample.args).shape == sample.input.shape
            continue
        with pytest.raises(error.error_type, match=f"^{name}: .*, expected"):
            getattr(F, name)(sample.input, *sample.args, **sample.kwargs)
        refused += 1
    assert refused


def lrn(x, size, alpha=1e-4, beta=0.75, bias=1.0):
    return [nk.local_response_norm(x, size, alpha, beta, bias, convention="onnx")]


def batch_norm(x, weight, bias, mean, variance, epsilon=1e-5, momentum=0.9, training_mode=0):
    running = {"running_mean": mean.copy(), "running_var": variance.copy()}
    options = {"training": bool(training_mode), "momentum": 1 - momentum}
    y = nk.batch_norm(x, weight, bias, epsilon, **running, **options)
    # ONNX's running variance is biased, so take the correction out again.
    count, kept = x.size // len(mean), momentum * variance
    return [
        y,
        running["running_mean"],
        kept + (running["running_var"] - kept) * (count - 1) / count,
    ]


# By the module that makes their cases. Layer norm's optional Mean and InvStdDev are not compared.
ONNX = {
    "lrn": lrn,
    "groupnormalization": lambda x, w, b, num_groups, epsilon=1e-5: [
        nk.group_norm(x, num_groups, w, b, epsilon)
    ],
    "instance_normalization": lambda x, w, b, epsilon=1e-5: [nk.instance_norm(x, w, b, epsilon)],
    "layernormalization": lambda x, w, b, axis=-1, epsilon=1e-5: [
        nk.layer_norm(x, x.shape[axis:], w, b, epsilon)
    ],
    "rmsnormalization": lambda x, w, axis=-1, epsilon=1e-5: [
        nk.rms_norm(x, x.shape[axis:], w, epsilon)
    ],
    "batch_normalization": batch_norm,
}


@pytest.mark.parametrize("module", ONNX)
def test_onnx_node_cases(module):
    known = len(node._NodeTestCases)
    importlib.import_module(f"{node.__name__}.{module}")  # registers them
    found = [case for case in node._NodeTestCases[known:] if "expanded" not in case.name]
    for case in found:
        (only,) = case.model.graph.node
        attributes = {a.name: helper.get_attribute_value(a) for a in only.attribute}
        for inputs, outputs in case.data_sets:
            for ours, theirs in zip(ONNX[module](*inputs, **attributes), outputs, strict=False):
                np.testing.assert_allclose(ours, theirs, case.rtol, case.atol, err_msg=case.name)
    assert len(found) >= 2
