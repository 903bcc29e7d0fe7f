"""The workloads that ONNX has an operator for, in ONNX Runtime: forward, float32 and planar."""

import torch

from normkit._command.bench.contenders import FORWARD, Calls
from normkit._command.bench.inputs import Inputs
from normkit._command.bench.onnx_graphs import NODES, session_for
from normkit._command.bench.workloads import Workload


def session(workload: Workload, inputs: Inputs) -> Calls:
    operator, attributes = workload.operator, workload.attributes
    if workload.dtype != "float32" or workload.layout != "planar" or operator not in NODES:
        return {}
    if operator == "local_response_norm" and (
        inputs.x.ndim != 4 or workload.integer("size") % 2 == 0
    ):
        return {}  # Its LRN takes only images and odd windows.
    arrays = [tensor.numpy() for tensor in (inputs.x, *inputs.parameters)]
    return {FORWARD: session_for(operator, attributes, arrays, torch.get_num_threads())}
