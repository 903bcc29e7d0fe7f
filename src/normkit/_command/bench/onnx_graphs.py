"""Opens ONNX Runtime sessions. It imports no PyTorch, since `normkit check` uses it too."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from onnx import TensorProto, helper

Floats = NDArray[np.floating]


class _Node(NamedTuple):
    op_type: str
    # The node takes these attributes of normkit's, under the same names.
    attributes: tuple[str, ...] = ()


# ONNX Runtime's batch norm does not train, so it is left out.
NODES = {
    "group_norm": _Node("GroupNormalization", ("num_groups",)),
    "instance_norm": _Node("InstanceNormalization"),
    "layer_norm": _Node("LayerNormalization"),
    "rms_norm": _Node("RMSNormalization"),
    "local_response_norm": _Node("LRN", ("size",)),
}


def session_for(
    operator: str, attributes: Mapping[str, object], arrays: Sequence[Floats], threads: int
) -> Callable[[], list[Floats]]:
    """Returns a call that runs the operator on these float32 arrays."""
    feed = dict(zip(("x", "weight", "bias"), arrays, strict=False))
    node = NODES[operator]
    norm = helper.make_node(node.op_type, list(feed), ["y"])
    norm.attribute.extend(helper.make_attribute(name, attributes[name]) for name in node.attributes)
    nodes = [norm]
    if attributes.get("activation") == "silu":
        nodes.append(helper.make_node("Sigmoid", ["y"], ["gate"]))
        nodes.append(helper.make_node("Mul", ["y", "gate"], ["activated"]))
    graph = helper.make_graph(
        nodes,
        operator,
        [helper.make_tensor_value_info(n, TensorProto.FLOAT, a.shape) for n, a in feed.items()],
        [helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, arrays[0].shape)],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=11)
    runner = open_session(model.SerializeToString(), threads)
    return lambda: runner.run(None, feed)


def open_session(model: bytes | Path, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # ONNX Runtime's idle threads would otherwise spin while the next contender runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options)
