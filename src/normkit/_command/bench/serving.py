"""These contenders of `normkit bench --models` keep their own copy of the weights."""

import copy
import importlib
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

Forward = Callable[..., Any]
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def first_output(model: Forward, inputs: Sequence[Tensor]) -> Tensor:
    result = model(*inputs)
    return result if isinstance(result, Tensor) else result[0]


def has_channels_last(model: nn.Module) -> bool:
    return any(isinstance(module, nn.Conv2d | nn.Conv3d) for module in model.modules())


def channels_last(model: nn.Module) -> nn.Module:
    """Copies a model with channels-last weights, whose layout its activations then take.

    `Module.to` would refuse a model that has both 2-D and 3-D convolutions.
    """
    model = copy.deepcopy(model)
    for parameter in model.parameters():
        if layout := _CHANNELS_LAST.get(parameter.ndim):
            parameter.data = parameter.data.to(memory_format=layout)
    return model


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


def export(model: nn.Module, inputs: Sequence[Tensor], folder: str) -> Path:
    """Writes the ONNX file that every engine runs, for inputs of these shapes."""
    path = Path(folder) / "model.onnx"
    torch.onnx.export(_FirstOutput(model).eval(), tuple(inputs), path, verbose=False)
    return path


def onnx_runtime(path: Path) -> Forward:
    from normkit._command.bench import onnx_graphs  # ONNX may not be installed.

    session = onnx_graphs.open_session(path, torch.get_num_threads())
    names = [each.name for each in session.get_inputs()]

    def forward(*inputs: Tensor) -> Tensor:
        feed = {name: x.numpy() for name, x in zip(names, inputs, strict=True)}
        return torch.from_numpy(session.run(None, feed)[0])

    return forward


def import_openvino() -> ModuleType:
    """Imports OpenVINO, and keeps its telemetry out of this process.

    A plain import sends an event and writes a client ID without asking. Where the telemetry
    package cannot be imported, OpenVINO takes a stub of its own that does nothing.
    """
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    return importlib.import_module("openvino")


def openvino(path: Path) -> Forward:
    """Compiles the file for the CPU. Each call overwrites the result of the call before it."""
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",  # The default is bfloat16, where the CPU has it.
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
    }
    request = import_openvino().Core().compile_model(path, "CPU", settings).create_infer_request()

    def forward(*inputs: Tensor) -> Tensor:
        arrays = [x.numpy() for x in inputs]
        return torch.from_numpy(request.infer(arrays, share_inputs=True, share_outputs=True)[0])

    return forward


ENGINES = {"onnxruntime": onnx_runtime, "openvino": openvino}
