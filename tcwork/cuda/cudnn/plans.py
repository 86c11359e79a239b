"""Keeps every plan that is timed for as long as the process lives.

Destroying a plan unloads the kernel that cuDNN generated for it, but CUPTI remembers that kernel's name, and gives it
to whichever kernel is loaded at the same address later.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, TypeVar

T = TypeVar("T")
_plans: dict[Hashable, Any] = {}


def lasting(recipe: Hashable, plan: T) -> T:
    """The first plan that was built by this recipe, so that repeating an experiment keeps nothing more."""
    first: T = _plans.setdefault(recipe, plan)
    return first
