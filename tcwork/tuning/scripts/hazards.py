"""What a change could break later in a script. A check runs only the start of the loop, so this reads the code."""

from __future__ import annotations

import ast
import re
from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple

from tcwork.tuning.scripts.sources import Position, calls_of, end_of, trees_with


class _Hazard(NamedTuple):
    forms: str  # a pattern for the change's id and its way: "calls", "lines", or the framework that takes a setting
    code: str  # a pattern, in which KEPT stands for any attribute that a `forward` sets
    harm: str


_HAZARDS = (
    _Hazard(r"(autocast|tf32).*", r"\bLBFGS\(", "L-BFGS stalls on gradients that are less exact"),
    _Hazard(
        r"autocast.* (lines|transformers)",
        r"\.register_forward(_pre)?_hook\(",
        "the hook would get 16-bit tensors, and NumPy has no bf16",
    ),
    _Hazard(
        r"autocast.*",
        r"\.(KEPT)\b(?!.*\.(float|double|argmax)\().*\.(cpu\(|numpy\(|to\(.cpu)",
        "`forward` would have left a 16-bit tensor, and NumPy has no bf16. Add `.float()` there",
    ),
    _Hazard(
        r"autocast.* lightning",
        r"(?<!\.float\(\))\.cpu\(|(?<!\.float\(\)\.cpu\(\))\.numpy\(|to\(.cpu|\.predict\(",
        "Lightning would hand out 16-bit tensors, and NumPy has no bf16",
    ),
    _Hazard(r"autocast.* lightning", r"BCELoss|binary_cross_entropy\(", "this loss raises an error under autocast"),
    _Hazard(
        r"autocast.* transformers",
        r"(torch\.save|(pickle|joblib|dill)\.dumps?)\((?![\w.]+\.state_dict\(\))|\.(jit|onnx|export)\b|deepcopy\(",
        "Accelerate would have replaced the model's `forward`",
    ),
    _Hazard(
        r"data-loader .*",
        r"IterableDataset\)|streaming=True|to_iterable_dataset\(",
        "there is an iterable data set, which each worker would repeat if the same call loads it",
    ),
)
_WAYS_TO_A_PART = "children", "register_forward_hook", "register_forward_pre_hook"


def hazard_of(id: str, way: str, units: Mapping[str, str]) -> str:
    """Why this change, made in this way, is not safe to advise; or an empty string."""
    for hazard in (each for each in _HAZARDS if re.fullmatch(each.forms, f"{id} {way}")):
        code = re.sub("KEPT", lambda _: "|".join(_kept_by_forward(units)) or "(?!)", hazard.code)
        for unit, text in units.items():
            if found := re.search(f"(?m)^[^#\n]*?({code})", text):
                place = Position(unit, text.count("\n", 0, found.start()) + 1, 0)
                return f"It could harm code that no check reaches. At `{place}`, {hazard.harm}."
    return ""


def _kept_by_forward(units: Mapping[str, str]) -> Iterator[str]:
    for node in (node for _, tree in trees_with("def forward(", units) for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef) and node.name == "forward":
            stores = (each for each in ast.walk(node) if isinstance(each, ast.Attribute))
            yield from (each.attr for each in stores if isinstance(each.ctx, ast.Store))


def views_of_parts(unit: str, tree: ast.Module, parts: Container[str]) -> Iterator[Position]:
    """The end of each `.view` in code that takes a part of a model by itself, whose output may be channels_last."""
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name != "forward"]
    top_level = [node for node in tree.body if not isinstance(node, ast.FunctionDef | ast.ClassDef)]
    for scope in (*functions, ast.Module(top_level, [])):
        attributes = (node.attr for node in ast.walk(scope) if isinstance(node, ast.Attribute))
        if any(name in parts or name in _WAYS_TO_A_PART for name in attributes):
            for call in calls_of("view", scope):
                is_a_shape = len(call.args) > 1 or any(isinstance(each, ast.UnaryOp) for each in call.args)  # no dtype
                if is_a_shape and isinstance(call.func, ast.Attribute):
                    yield end_of(call.func, unit)
