"""The workloads that ONNX has an operator for, in ONNX Runtime: forward, float32 and planar."""

import onnxruntime
import torch
from onnx import TensorProto, helper

from normkit._bench.contenders import FORWARD, Calls
from normkit._bench.inputs import Inputs
from normkit._bench.workloads import Workload


def session(workload: Workload, inputs: Inputs) -> Calls:
    if workload.dtype != "float32" or workload.layout != "planar":
        return {}
    names = ["x", "weight", "bias"][: 1 + len(inputs.parameters)]
    if workload.operator == "group_norm":
        groups = workload.attributes["num_groups"]
        nodes = [helper.make_node("GroupNormalization", names, ["y"], num_groups=groups)]
    elif workload.operator == "local_response_norm":
        nodes = [helper.make_node("LRN", names, ["y"], size=workload.attributes["size"])]
    else:
        return {}
    if workload.attributes.get("activation") == "silu":
        nodes.append(helper.make_node("Sigmoid", ["y"], ["gate"]))
        nodes.append(helper.make_node("Mul", ["y", "gate"], ["activated"]))
    feed = dict(zip(names, (t.numpy() for t in (inputs.x, *inputs.parameters)), strict=True))
    graph = helper.make_graph(
        nodes,
        workload.operator,
        [helper.make_tensor_value_info(n, TensorProto.FLOAT, a.shape) for n, a in feed.items()],
        [helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, workload.shape)],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its idle threads would otherwise spin through the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    runner = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return {FORWARD: lambda: runner.run(None, feed)}
