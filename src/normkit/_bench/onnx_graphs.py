"""Single operators as ONNX Runtime sessions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnxruntime
from onnx import TensorProto, helper

# The node, and the attribute that it takes from ours. ONNX Runtime's batch norm does not train.
NODES = {
    "group_norm": ("GroupNormalization", "num_groups"),
    "instance_norm": ("InstanceNormalization", None),
    "layer_norm": ("LayerNormalization", None),
    "rms_norm": ("RMSNormalization", None),
    "local_response_norm": ("LRN", "size"),
}


def session_for(
    operator: str, attributes: Mapping[str, Any], arrays: Sequence[Any], threads: int
) -> Callable[[], Any]:
    """A call that runs the operator on these float32 arrays."""
    feed = dict(zip(("x", "weight", "bias"), arrays, strict=False))
    kind, taken = NODES[operator]
    nodes = [
        helper.make_node(kind, list(feed), ["y"], **({taken: attributes[taken]} if taken else {}))
    ]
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
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Its idle threads would otherwise spin through the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    runner = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda: runner.run(None, feed)
