"""These contenders of `normkit bench --models` keep their own copy of the weights."""

import importlib
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

Forward = Callable[..., Any]


def first_output(model: Forward, inputs: Sequence[Tensor]) -> Tensor:
    result = model(*inputs)
    return result if isinstance(result, Tensor) else result[0]


def frozen_inductor(model: nn.Module, inputs: Sequence[Tensor]) -> Forward:
    """Compiles a model with Inductor's freezing.

    Dynamo does not read `options`, so the first call also sets the global setting.
    """
    compiled = torch.compile(model, options={"freezing": True})
    settings = importlib.import_module("torch._inductor.config")
    with settings.patch(freezing=True), torch.no_grad():
        compiled(*inputs)
    return compiled


class _FirstOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> Tensor:
        return first_output(self.model, inputs)


def onnx_runtime(model: nn.Module, inputs: Sequence[Tensor]) -> Forward:
    """Exports a model to ONNX Runtime on the CPU, for inputs of these shapes."""
    from normkit._command.bench import onnx_graphs  # ONNX may not be installed.

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder) / "model.onnx"
        torch.onnx.export(_FirstOutput(model).eval(), tuple(inputs), path, verbose=False)
        session = onnx_graphs.open_session(path, torch.get_num_threads())
    names = [each.name for each in session.get_inputs()]

    def forward(*given: Tensor) -> Tensor:
        feed = {name: x.numpy() for name, x in zip(names, given, strict=True)}
        return torch.from_numpy(session.run(None, feed)[0])

    forward(*inputs)  # This raises if the exporter has dropped an input.
    return forward
