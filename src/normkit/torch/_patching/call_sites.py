"""Derives a `forward` with fused call sites from the installed source of the original.

`h = self.norm(x)` followed by `h = self.act(h)` becomes one call of `fusion.pair`. The
intermediate value has no other reader, and `pair` calls both modules whenever it cannot fuse, so
the rewrite holds whatever the two attributes turn out to be. The second statement may stand under
`if self.act is not None`.
"""

import ast
import copy
import functools
import linecache
import types
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from torch import nn

from normkit.torch._patching import fusion
from normkit.torch._patching.norms import Function

# The derived function gets its helpers as keyword defaults, and so works wherever it is bound.
_PAIR, _OWN_NORM = "_normkit_pair", "_normkit_own_norm"
_HELPERS = {_PAIR: fusion.pair, _OWN_NORM: fusion.own_group_norm}
_OWN_FUNCTION = "nn.functional.group_norm"
_OWN_ARGUMENTS = ["self.num_groups", "self.weight", "self.bias", "self.eps"]


def fused(forward: Function, norms: Collection[str], owner: type[nn.Module]) -> Function | None:
    """None if it has no such call site, or if its source is not what is running."""
    code = getattr(forward, "__code__", None)
    if code is None or code.co_varnames[:1] != ("self",):
        return None
    if "__init_subclass__" in code.co_qualname and hasattr(forward, "__wrapped__"):
        inner = fused(forward.__wrapped__, norms, owner)  # A subclass gets that wrapper anew.
        if inner is None:
            return None
        subclass: type[nn.Module] = type(owner.__name__, (owner,), {"forward": inner})
        return subclass.forward
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename, forward.__globals__)))
    except SyntaxError:
        return None
    rewriter = _Rewriter(norms, forward.__globals__.get("nn") is nn)
    if _compiled(tree, code) != code:
        return None
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.lineno == code.co_firstlineno:
            node.body = rewriter.block(node.body)
            node.args.kwonlyargs += [ast.arg(name) for name in _HELPERS]
            node.args.kw_defaults += [None] * len(_HELPERS)
    if rewriter.sites == 0:
        return None
    rewritten = _compiled(ast.fix_missing_locations(tree), code)
    assert rewritten is not None
    defaults, closure = forward.__defaults__, forward.__closure__
    function = types.FunctionType(rewritten, forward.__globals__, None, defaults, closure)
    function.__kwdefaults__ = (forward.__kwdefaults__ or {}) | _HELPERS
    return functools.wraps(forward)(function)


def _compiled(tree: ast.Module, model: types.CodeType) -> types.CodeType | None:
    def nested(code: types.CodeType) -> Iterator[types.CodeType]:
        for constant in code.co_consts:
            if isinstance(constant, types.CodeType):
                yield from (constant, *nested(constant))

    place = model.co_qualname, model.co_firstlineno
    codes = nested(compile(tree, model.co_filename, "exec", dont_inherit=True))
    return next((code for code in codes if (code.co_qualname, code.co_firstlineno) == place), None)


def _name(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _helper_call(helper: str, settings: Sequence[str | bool], x: ast.expr) -> ast.Call:
    return ast.Call(_name(helper), [_name("self"), *map(ast.Constant, settings), x], [])


class _ModuleCall(NamedTuple):
    """`self.<name>(argument)`."""

    name: str
    argument: ast.expr


def _module_call(node: ast.expr) -> _ModuleCall | None:
    match node:
        case ast.Call(ast.Attribute(ast.Name("self"), name), [argument], []):
            return None if isinstance(argument, ast.Starred) else _ModuleCall(name, argument)
    return None


class _Step(NamedTuple):
    """`<variable> = self.<module>(<variable>)`."""

    variable: str
    module: str
    statement: ast.stmt
    is_optional: bool = False  # whether it stands under `if self.<module> is not None`


def _step(statement: ast.stmt) -> _Step | None:
    match statement:
        case ast.Assign([ast.Name(variable)], value) if call := _module_call(value):
            if isinstance(call.argument, ast.Name) and call.argument.id == variable:
                return _Step(variable, call.name, statement)
        case ast.If(test, [inner], []) if step := _step(inner):
            if ast.unparse(test) == f"self.{step.module} is not None":
                return step._replace(statement=statement, is_optional=True)
    return None


class _Rewriter:
    def __init__(self, norms: Collection[str], knows_nn: bool) -> None:
        self._norms, self._knows_nn, self.sites = norms, knows_nn, 0

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        result: list[ast.stmt] = []
        for statement in statements:
            if isinstance(statement, ast.If | ast.For):
                statement.body = self.block(statement.body)
                statement.orelse = self.block(statement.orelse)
            sites = self.sites
            if step := _step(statement):
                joined = self._joined(result, step)
            result = joined if self.sites > sites else [*result, statement]
        return result

    def _joined(self, before: list[ast.stmt], step: _Step) -> list[ast.stmt]:
        """`before` and then the step, which moves into the branches of a last `if`."""
        match before[-1:]:
            case [ast.If(test, body, orelse) as last]:
                branches = (self._joined(branch, step) for branch in (body, orelse))
                return [*before[:-1], ast.copy_location(ast.If(test, *branches), last)]
            case [ast.Assign([ast.Name(name)] as targets, value) as last] if name == step.variable:
                if call := self._fused_call(value, step):
                    self.sites += 1
                    return [*before[:-1], ast.copy_location(ast.Assign(targets, call), last)]
        return [*before, copy.deepcopy(step.statement)]

    def _fused_call(self, value: ast.expr, step: _Step) -> ast.Call | None:
        following = step.module, step.is_optional
        if (call := _module_call(value)) and call.name in self._norms:
            return _helper_call(_PAIR, [call.name, *following], call.argument)
        match value:
            case ast.Call(function, [x, *rest], []) if self._knows_nn:
                if list(map(ast.unparse, [function, *rest])) == [_OWN_FUNCTION, *_OWN_ARGUMENTS]:
                    return _helper_call(_OWN_NORM, following, x)
        return None
