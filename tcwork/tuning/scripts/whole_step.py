"""Finds the statements of a loop's body that can move into a function, which `graphed` then replays as one graph.

`graphed` itself makes sure that a replay does what the call would. Here it only matters that the move changes nothing.
"""

from __future__ import annotations

import ast
from collections.abc import Hashable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch

from tcwork.tuning.scripts import sources
from tcwork.tuning.scripts.runs import Span
from tcwork.tuning.scripts.sources import Position
from tcwork.tuning.scripts.stack import Stack

_OF_THE_STEP, _ON_THE_HOST = {"zero_grad", "backward"}, {"item", "cpu", "tolist", "numpy", "print", "next"}
_VALUE_ONLY, _DERIVATIVES = {"item", "detach", "data", "argmax", "shape", "size"}, {"backward", "grad"}
_CONDITIONAL = (ast.IfExp, ast.BoolOp, ast.Lambda, ast.comprehension, ast.ListComp, ast.DictComp, ast.GeneratorExp)
_MOVABLE = (ast.Assign, ast.AugAssign, ast.Expr, ast.With)


def span_in(stack: Stack, loop_start: Position, place: Position) -> Span | None:
    """The statements from the first call of a model to the weight update, which is running now."""
    if not (frame := stack.frame_at(loop_start)):
        return None
    running, runs_once = dict(stack.statements()), frame is stack.frame_at(place)
    loop, scopes = running[loop_start], list(map(stack.tree, sources.units_of(sources.file_of(loop_start.unit))))
    outer = running[place if runs_once else next(each for each in running if stack.frame_at(each) is frame)]
    body: list[ast.stmt] = getattr(loop, "body", [])
    line, own = frame.f_lineno, dict(frame.f_locals)
    variables = frame.f_globals | own
    last = next((n for n, each in enumerate(body) if each.lineno <= line <= (each.end_lineno or 0)), None)
    if last is None:
        return None
    first = next((n for n, each in enumerate(body[:last]) if _is_of_the_step(each, variables)), last)
    changing = set(names_in([outer], ast.Store))
    while first and _makes_a_tensor(body[first - 1], changing):
        first -= 1
    moved, kept = body[first : last + 1], [*body[:first], *body[last + 1 :]]
    nodes = [node for each in moved for node in ast.walk(each)]
    is_movable = all(isinstance(node, _MOVABLE) for node in nodes if isinstance(node, ast.stmt))
    lines = moved[0].lineno, moved[-1].end_lineno or 0
    shares_a_line = any(each.lineno in lines or each.end_lineno in lines for each in kept)
    if not is_movable or shares_a_line or moved[0].lineno == loop.lineno or _ON_THE_HOST & set(_called(moved)):
        return None
    inputs, stored = list[str](), list[str]()
    for statement in _simple(moved):
        inputs += [name for name in names_in([statement], ast.Load) if name in changing and name not in stored]
        stored += names_in([statement], ast.Store)
    inside = set(map(id, nodes))
    outside = [node for scope in scopes for node in _sharing_variables(scope, loop) if id(node) not in inside]
    read = {node.id for node in outside if isinstance(node, ast.Name)}
    outputs = [name for name in dict.fromkeys(stored) if name in read or name in inputs]
    tensors = [name for name in outputs if isinstance(variables.get(name), torch.Tensor)]
    if any(name in inputs or not isinstance(variables.get(name), float) for name in {*outputs} - {*tensors}):
        return None
    attached = [name for name in tensors if variables[name].requires_grad]
    if _may_be_differentiated(attached, outside, stack, inside):
        return None
    code = frame.f_code
    of_the_call = set() if runs_once else {*code.co_varnames, *code.co_cellvars, *code.co_freevars} - changing
    constants = sorted(of_the_call & set(names_in(moved, ast.Load)))
    # An argument is always read, whereas the step may read a variable only when it has a value.
    branches = [node for node in nodes if isinstance(node, _CONDITIONAL)]
    if not {*inputs, *constants}.isdisjoint(names_in(branches, ast.Load)):
        return None
    if not all(own.get(name) is not None and isinstance(own[name], Hashable) for name in constants):
        return None
    returned = {name: f"{name}.detach()" if name in tensors else name for name in outputs}
    return Span(*lines, list(dict.fromkeys(inputs)), returned, None if runs_once else constants)


def names_in(trees: Sequence[ast.AST], use: type[ast.expr_context]) -> list[str]:
    names = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name))
    return [name.id for name in sorted(names, key=attrgetter("lineno", "col_offset")) if isinstance(name.ctx, use)]


def _sharing_variables(tree: ast.AST, loop: ast.AST) -> list[ast.AST]:
    """All its nodes but the local variables of other functions, which may have the same names as the loop's."""
    foreign: set[ast.AST] = set()
    for function in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
        nodes = list(ast.walk(function))
        if loop not in nodes and not any(isinstance(node, ast.Global | ast.Nonlocal) for node in nodes):
            own = {*names_in(function.body, ast.Store), *(argument.arg for argument in function.args.args)}
            foreign |= {node for node in nodes if isinstance(node, ast.Name) and node.id in own}
    return [node for node in ast.walk(tree) if node not in foreign]


def _may_be_differentiated(outputs: list[str], outside: list[ast.AST], stack: Stack, inside: set[int]) -> bool:
    """Whether code outside the step, which may not have run yet, could need the gradient of a detached output."""
    of_values = {id(node.value) for node in outside if isinstance(node, ast.Attribute) and node.attr in _VALUE_ONLY}
    names = [node for node in outside if isinstance(node, ast.Name) and id(node) not in of_values]
    if set(outputs).isdisjoint(names_in(names, ast.Load)):
        return False
    # A project may have hundreds of modules, so only those that could hold such a call are parsed.
    units = (unit for unit, text in stack.units().items() if any(name in text for name in _DERIVATIVES))
    nodes = (node for unit in units for node in ast.walk(stack.tree(unit)) if id(node) not in inside)
    return not _DERIVATIVES.isdisjoint(_called([node for node in nodes if isinstance(node, ast.Call)]))


def _simple(statements: Sequence[ast.stmt]) -> Iterator[ast.AST]:
    """The parts in the order in which they run. Each reads its names before it assigns any."""
    for statement in statements:
        if isinstance(statement, ast.With):
            yield from (*statement.items, *_simple(statement.body))
        elif isinstance(statement, ast.AugAssign) and isinstance(statement.target, ast.Name):
            yield from (ast.copy_location(ast.Name(statement.target.id, ast.Load()), statement), statement)
        else:
            yield statement


def _called(trees: Sequence[ast.AST]) -> list[str]:
    calls = (node.func for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call))
    return [getattr(function, "attr", None) or getattr(function, "id", "") for function in calls]


def _is_of_the_step(statement: ast.stmt, variables: Mapping[str, Any]) -> bool:
    own = getattr(variables.get("self"), "__dict__", {})
    visible = {**own.get("_modules", {}), **own, **variables}
    called = _called([statement])
    assigned = [variables[name] for name in names_in([statement], ast.Store) if name in variables]
    if any(name in _OF_THE_STEP or isinstance(visible.get(name), torch.nn.Module) for name in called):
        return True
    # Such as `loss = compute_loss(model, x)`. A copy from the host must stay outside, even if its name is used again.
    return {"to", "cuda"}.isdisjoint(called) and any(torch.is_tensor(each) and each.grad_fn for each in assigned)


def _makes_a_tensor(statement: ast.stmt, changing: set[str]) -> bool:
    """Whether it makes one on the GPU from nothing, as a PINN does its points."""
    keywords = [node.arg for node in ast.walk(statement) if isinstance(node, ast.keyword)]
    is_new = changing.isdisjoint(names_in([statement], ast.Load)) and "to" not in _called([statement])
    return isinstance(statement, ast.Assign) and "device" in keywords and is_new
