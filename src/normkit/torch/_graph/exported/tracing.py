"""Gives an exported graph what Dynamo would: a fake value for each node, and guards for those.

The program's own fake tensors show only the exported call, with its strides, dtypes and modes. So
the graph runs again, on fakes of the real arguments.
"""

import copy
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from normkit.torch import _private
from normkit.torch._graph import operations
from normkit.torch._graph.values import VALUE, hint, tensors_in, value


class Trace(torch.fx.Interpreter):
    """A copy of a graph that has run on fakes of some arguments. It raises what the run raises."""

    module: GraphModule

    def __init__(
        self, original: GraphModule, inputs: Sequence[object], weights: Sequence[Tensor]
    ) -> None:
        from torch.fx.experimental import symbolic_shapes  # It imports SymPy.

        module = GraphModule(original, copy.deepcopy(original.graph))
        _inline_idle_switches(module)
        super().__init__(module)
        self.extra_traceback = False
        self._shapes: Any = symbolic_shapes.ShapeEnv()
        self._mode = _private.FakeTensorMode(shape_env=self._shapes)
        self._has_last_volumes = False
        given = [*map(_as_tensor, inputs), *weights]
        fakes = list(map(self._fake, module.graph.find_nodes(op="placeholder"), given))
        self._guarded = tensors_in(fakes[: len(inputs)])
        for place in (place for place, each in enumerate(inputs) if may_be_a_size(each)):
            fakes[place] = fakes[place].shape[0]
        with self._mode, _private.python_dispatcher():
            self.run(*fakes)

    def _fake(self, placeholder: Node, given: object) -> Any:
        """Returns a stand-in, which has a symbol for each size that the program lets change."""
        from torch.fx.experimental.symbolic_shapes import DimDynamic, StatelessSymbolicContext

        exported = placeholder.meta.get("val")
        is_dynamic_int = isinstance(exported, torch.SymInt)
        if not isinstance(given, Tensor):
            return self._shapes.create_unbacked_symint() if is_dynamic_int else given
        sizes = [exported] if is_dynamic_int else getattr(exported, "shape", ())
        kinds = [DimDynamic.STATIC if type(n) is int else DimDynamic.DYNAMIC for n in sizes]
        if len(kinds) != given.ndim or DimDynamic.DYNAMIC not in kinds:
            return self._mode.from_tensor(given, static_shapes=True)
        return self._mode.from_tensor(given, symbolic_context=StatelessSymbolicContext(kinds))

    def run_node(self, n: Node) -> Any:
        with self._shapes.suppress_guards() if self._needs_no_guards(n) else nullcontext():
            found = super().run_node(n)
        if n.op != "output":
            n.meta[VALUE] = found
        for size in (size for tensor in tensors_in(found) for size in tensor.shape):
            if hint(size) is not None and size <= 1:
                int(size)  # This and the comparison add the guards that `values.shape_of` promises.
        return found

    def _needs_no_guards(self, node: Node) -> bool:
        """A convolution picks its kernel by thresholds on sizes, each of which would need a graph.

        The choice shows only for channels-last volumes, whose layout one of the kernels drops.
        """
        if node.op != "call_function" or not operations.spelled_name(node).startswith("conv"):
            return False
        strides = [hint(x.stride()) for x in tensors_in(list(map(value, node.all_input_nodes)))]
        self._has_last_volumes |= any(len(s) == 5 and s[1] == 1 != s[4] for s in strides)
        return not self._has_last_volumes

    def guard(self) -> Callable[[Sequence[object]], bool]:
        """Returns a test of whether the trace holds for other inputs."""
        shapes = self._shapes
        code = shapes.produce_guards_expression(self._guarded, ignore_static=False) or "True"
        return lambda inputs: shapes.evaluate_guards_expression(
            code, tensors_in(list(map(_as_tensor, inputs)))
        )


def may_be_a_size(given: object) -> TypeGuard[int]:
    return type(given) is int and 0 <= given <= sys.maxsize


def _as_tensor(given: object) -> object:
    """Turns an integer into a tensor's length, the one public way to a symbol that has guards."""
    return torch.empty(given, dtype=torch.uint8, device="meta") if may_be_a_size(given) else given


def without_history(given: object) -> object:
    """Returns a tensor of the same form that is no view, so that no guard asks where it lies."""
    if not isinstance(given, Tensor):
        return given
    with torch.inference_mode(False):
        alike = given.new_empty(0).set_(given.untyped_storage(), 0, given.shape, given.stride())
        return alike.requires_grad_(given.requires_grad)


def _inline_idle_switches(module: GraphModule) -> None:
    """Inlines each region that sets the gradient mode to what it is, so that passes reach it."""
    graph = module.graph
    for node in graph.nodes:
        is_switch = operations.spelled_name(node) == "wrap_with_set_grad_enabled"
        if not is_switch or node.args[0] != torch.is_grad_enabled():
            continue
        _, body, *inputs = node.args
        region: Any = module.get_submodule(body.target).graph
        copies = dict(zip(region.find_nodes(op="placeholder"), inputs, strict=True))
        with graph.inserting_before(node):
            results: Any = graph.graph_copy(region, copies)
        for inner in region.find_nodes(op="get_attr"):
            copies[inner].target = f"{body.target}.{inner.target}"
        for user in list(node.users):
            user.replace_all_uses_with(results[user.args[1]])
            graph.erase_node(user)
        graph.erase_node(node)
        graph.erase_node(body)
