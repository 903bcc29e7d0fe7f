"""Moves a program's computation out of its module, into a graph whose weights are inputs."""

from collections.abc import Collection
from typing import Any

from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from normkit.torch._graph.values import STATE

Home = tuple[dict[str, Any], str]
"""This is the dictionary that holds a module's tensor, and the tensor's key.

Reading a small model's weights as attributes would take a good part of its time.
"""


def lift(module: GraphModule) -> tuple[GraphModule, list[Home]]:
    """Returns a graph that takes the flat inputs and then the weights, and where those are."""
    read = [node for node in module.graph.find_nodes(op="get_attr") if node.users]
    homes = {node: home for node in read if (home := _home_of(module, str(node.target)))}
    return GraphModule(module, _with_inputs(module.graph, homes)), list(homes.values())


def _home_of(module: nn.Module, path: str) -> Home | None:
    """Returns None for an attribute that is no tensor, such as the branch of a `cond`."""
    owner_path, _, name = path.rpartition(".")
    owner = module.get_submodule(owner_path)
    if not isinstance(tensor := getattr(owner, name), Tensor):
        return None
    tables = [each for each in (vars(owner), *vars(owner).values()) if isinstance(each, dict)]
    return next(table for table in tables if table.get(name) is tensor), name


def _with_inputs(original: Graph, weights: Collection[Node]) -> Graph:
    graph, copies = Graph(), {}
    for node in *original.find_nodes(op="placeholder"), *weights:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta |= {STATE: True} if node in weights else {"val": node.meta.get("val")}
    for node in filter(_is_of_the_model, original.nodes):
        if node not in copies and (node.users or node.op != "get_attr"):
            copies[node] = graph.node_copy(node, copies.__getitem__)
    return graph


def _is_of_the_model(node: Node) -> bool:
    """The only module that an exported graph calls is the one that checks its inputs."""
    return node.op not in ("placeholder", "call_module")


def delegate(module: GraphModule, other: nn.Module) -> None:
    """Makes the other compute the results. The module keeps its signature, state and checks."""
    graph = module.graph
    module.normkit = other
    *nodes, output = graph.nodes
    with graph.inserting_before(output):
        output.args = (graph.call_module("normkit", tuple(graph.find_nodes(op="placeholder"))),)
    for node in filter(_is_of_the_model, reversed(nodes)):
        graph.erase_node(node)
    module.recompile()
