"""Says what the back end has fused, and which norms it has left and why."""

import functools
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from normkit.torch._graph import calls, checkpoints, elementwise, operations, patterns
from normkit.torch._graph.values import shape_of
from normkit.torch._kernels.routes import PLAIN

_log = logging.getLogger("normkit")
_REASON, _FINDINGS = "normkit_reason", "normkit_findings"
# This many operations may lie between a root and the product that applies it.
_STEPS_FROM_ROOT = 3

SAVES_NO_PASS = "a call would save no pass"
NATIVE_IS_FUSED = "PyTorch's own kernel is as fast"
# A norm that is left for one of these reasons loses nothing, so it deserves no warning.
_HARMLESS = None, SAVES_NO_PASS, NATIVE_IS_FUSED
# A finding of this name is about the whole model, and its place is the name of a class.
_SUBCLASS = "tensor subclass"
_HAND_WRITTEN = "hand-written norm"


class Finding(NamedTuple):
    """A call, or a norm or convolution that stays PyTorch's. `problem` then says why."""

    place: str
    name: str
    problem: str | None = None


listeners: list[Callable[[Finding], None]] = []


@contextmanager
def findings() -> Iterator[list[Finding]]:
    """Collects the findings of the graphs that are compiled within this context."""
    found: list[Finding] = []
    listener = found.append
    listeners.append(listener)
    try:
        yield found
    finally:
        listeners.remove(listener)


def note_refusal(node: Node, reason: object) -> None:
    """Notes why the node stays PyTorch's, unless it has a reason already."""
    node.meta.setdefault(_REASON, str(reason))


def note_frozen(product: Node, *steps: str) -> None:
    """Notes that a convolution or linear layer has frozen weights, and has taken in these steps."""
    first = Finding(_place(product), f"frozen {operations.read(product).name}")
    (so_far,) = [each for each in product.meta.get(_FINDINGS, ()) if not each.problem] or [first]
    product.meta[_FINDINGS] = [so_far._replace(name=" + ".join([so_far.name, *steps]))]


def note_kept(kept: Node, norms: Iterable[Node]) -> None:
    """Notes that these calls run once, and that their results are kept."""
    names = {norm: calls.read(norm).operator.name for norm in norms}
    kept.meta[_FINDINGS] = [Finding(_place(norm), f"frozen {name}") for norm, name in names.items()]


def note_own(node: Node, name: str, problem: str | None = None) -> None:
    """Notes that the node runs normkit's kernel although it is no call, or why it does not."""
    node.meta[_FINDINGS] = [Finding(_place(node), name, problem)]


def survey(graph: Graph, usual_reason: str) -> Iterator[Finding]:
    yield from _subclasses_that_break(graph)
    yield from _norms_in_blocks(graph)
    for node in graph.nodes:
        name, reason = operations.read(node).name, node.meta.get(_REASON, usual_reason)
        yield from node.meta.get(_FINDINGS, ())
        if calls.is_call(node):
            call = calls.read(node)
            yield Finding(_place(node), " + ".join([call.operator.name, *call.steps]))
        elif name in patterns.FUNCTIONS:
            yield Finding(_place(node), name, reason)
        elif not name and operations.spelled_name(node) in patterns.FUNCTIONS and node.args:
            yield Finding(_place(node), operations.spelled_name(node), _UNREAD)
        elif name in ("mul", "div") and _applies_a_root(node):
            yield Finding(_place(node), _HAND_WRITTEN, reason)


_UNREAD = "it takes a tensor that is not a plain one, or writes to a given one"


def _norms_in_blocks(graph: Graph) -> Iterator[Finding]:
    """Yields the norms in the graphs that this one calls, which no pass enters."""
    module: Any = graph.owning_module
    for node in graph.find_nodes(op="get_attr"):
        block = attrgetter(str(node.target))(module)
        if not isinstance(block, GraphModule) or block in checkpoints.with_regions(module):
            continue
        graphs = [each.graph for each in block.modules() if isinstance(each, GraphModule)]
        for inner in (n for each in graphs for n in each.nodes if n.op.startswith("call")):
            name = operations.spelled_name(inner).partition(".")[0].strip("_")
            if name in patterns.FUNCTIONS or name == "rsqrt":
                name = _HAND_WRITTEN if name == "rsqrt" else name
                yield Finding(_place(inner), name, _IN_A_BLOCK)


_IN_A_BLOCK = "it is inside torch.cond, an exported autocast or no_grad block, or the like"


def _subclasses_that_break(graph: Graph) -> Iterator[Finding]:
    """Yields the classes among the inputs, if the graph ends inside a `__torch_function__`.

    Dynamo then leaves many norms out of all graphs, where no other finding can name them.
    """
    ending = getattr(graph.owning_module, "compile_subgraph_reason", None)
    if any("__torch_function__" in frame.name for frame in getattr(ending, "user_stack", ())):
        for cls in {node.type for node in graph.find_nodes(op="placeholder")}:
            if isinstance(cls, type) and issubclass(cls, Tensor) and cls not in PLAIN:
                yield Finding(cls.__name__, _SUBCLASS, _BREAKS.format(cls.__name__))


_BREAKS = (
    "Dynamo cannot trace {0}.__torch_function__, so the graph breaks and the back end misses "
    "norms. Pass a plain tensor, as in model(x.as_subclass(torch.Tensor)), or use "
    "normkit.torch.patch without the back end to keep the {0}."
)


def _applies_a_root(node: Node) -> bool:
    """Returns whether the node applies a root to a larger tensor, as a hand-written norm does."""
    if not elementwise.is_elementwise(node):
        return False
    sources = elementwise.tensors_of(node)
    small = [each for each in sources if shape_of(each) not in (shape_of(node), ())]
    for _ in range(_STEPS_FROM_ROOT + 1):
        if any(operations.read(each).name in ("sqrt", "rsqrt", "norm", "std") for each in small):
            return True
        small = [source for each in small for source in each.all_input_nodes]
    return False


def _place(node: Node) -> str:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return (paths[-1].rpartition("']")[2].strip(".") if paths else "") or node.name


def sentences(found: Sequence[Finding]) -> Iterator[str]:
    """Words the findings for the logger and for `explain`."""
    fused = Counter(finding.name for finding in found if finding.problem is None)
    if fused:
        listed = ", ".join(f"{count} × {name}" for name, count in fused.most_common())
        yield f"The back end makes one call of each of these: {listed}."
    else:
        yield "The back end reaches no norm."
    left: dict[tuple[str, str], list[str]] = {}
    for place, name, problem in found:
        if problem is not None:
            left.setdefault((name, problem), []).append(place)
    for (name, problem), places in left.items():
        leaves = f"The back end leaves {len(places)} × {name}, first in {places[0]}: {problem}."
        yield problem if name == _SUBCLASS else leaves


def tell(found: Sequence[Finding], warns: bool) -> None:
    """With `warns`, a norm that is left at a loss makes the message a warning."""
    for finding in found:
        for listener in listeners:
            listener(finding)
    for finding in found:
        if finding.name == _SUBCLASS:
            _warn_once(finding.problem)
    if found := [each for each in found if each.name != _SUBCLASS]:
        norms = [each for each in found if each.name not in operations.MATRIX_PRODUCTS]
        is_warning = warns and any(each.problem not in _HARMLESS for each in norms)
        _log.log(logging.WARNING if is_warning else logging.INFO, "%s", " ".join(sentences(found)))


@functools.cache
def _warn_once(message: str) -> None:
    _log.warning("%s", message)
