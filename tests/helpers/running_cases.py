"""Training calls whose running statistics are compared with the reference's."""

import cases
import numpy as np
import torch
from torch_cases import to_array, to_tensor

import normkit.torch.functional as F

CASES = [
    cases.batch_norm((3, 5, 3, 4), mean=100),
    cases.batch_norm((7, 4, 3)),
    cases.batch_norm((2, 10, 2, 3), channels_last=True),
    cases.instance_norm((3, 4, 10), mean=3),
    cases.instance_norm((4, 3, 10), lengths=[10, 1, 0, 4]),
    cases.instance_norm((2, 3, 10), lengths=[1, 0]),
]


def start(case):
    """Strided, so that a kernel's update has to be written back."""
    table = np.random.default_rng(1).uniform(1, 2, (case.shape[1], 2)).astype("f")
    return {"running_mean": table[:, 0], "running_var": table[:, 1].copy()}


def expected(case):
    running = start(case)
    case.expected(*case.arrays(), momentum=0.3, **running)
    return list(running.values())


def check_with_torch(case, device="cpu", wrap=lambda function: function):
    x, weight, bias = (to_tensor(array, device) for array in case.arrays()[0])
    running = [to_tensor(array, device) for array in start(case).values()]
    extras = (
        {"lengths": torch.tensor(case.attributes["lengths"])}
        if "lengths" in case.attributes
        else {}
    )
    wrap(getattr(F, case.operator))(x, *running, weight, bias, True, 0.3, **extras)
    cases.assert_accurate(map(to_array, running), expected(case))
