"""The table of cases, in PyTorch's terms."""

from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F

from normkit.torch import functional

_RENAMED = {"axis": "dim", "max_norm": "maxnorm"}
_ACTIVATIONS = {None: lambda y: y, "gelu_tanh": lambda y: F.gelu(y, approximate="tanh")}


def _group_norm(input, num_groups, weight, bias, activation):
    if weight is None and bias is not None:
        weight = torch.ones_like(bias)
    y = F.group_norm(input, num_groups, weight, bias)
    return (_ACTIVATIONS.get(activation) or getattr(F, activation))(y)


STOCK = SimpleNamespace(
    group_norm=_group_norm,
    local_response_norm=F.local_response_norm,
    renorm=torch.renorm,
    weight_norm=lambda v, g, dim: torch._weight_norm(v, g, -1 if dim is None else dim),
)


def to_tensor(array, device="cpu"):
    if array is None:
        return None
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(array).to(device)


def to_array(tensor):
    return None if tensor is None else tensor.detach().cpu().double().numpy()


def function_of(case, library=functional):
    """A function of the case's tensors alone."""
    operator = getattr(library, case.operator)
    keywords = {_RENAMED.get(name, name): value for name, value in case.attributes.items()}
    if case.operator == "group_norm":
        return lambda x, weight, bias: operator(x, weight=weight, bias=bias, **keywords)
    return lambda *tensors: operator(*tensors, **keywords)


def leaves(arrays, device="cpu"):
    return [None if a is None else to_tensor(a, device).requires_grad_() for a in arrays]


def differentiate(function, tensors, dy):
    """The result, and a gradient or None for each tensor."""
    y = function(*tensors)
    wanted = [tensor is not None and tensor.requires_grad for tensor in tensors]
    inputs = [tensor for tensor, is_wanted in zip(tensors, wanted, strict=True) if is_wanted]
    found = iter(torch.autograd.grad(y, inputs, dy.to(y.dtype)))
    return [y, *(next(found) if is_wanted else None for is_wanted in wanted)]


def results(case, arrays, dy, function=None, device="cpu"):
    found = differentiate(
        function or function_of(case), leaves(arrays, device), to_tensor(dy, device)
    )
    return [to_array(tensor) for tensor in found]


def expected(case, arrays, dy):
    return case.expected(arrays, dy, **({"eps": 1e-7} if case.operator == "renorm" else {}))
