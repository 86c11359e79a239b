"""Audits and tunes a script or a notebook as it is, in child processes that can change nothing.

`tuner` decides what to run, and `runs` starts each process in a `sandbox`. There `child` runs the `sources` behind
`guards`, and either takes their `timing` or makes `steps` for the search. `edits` turns what it keeps into a diff.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from tcwork.model.errors import BadInput


def is_a_script(subject: object) -> bool:
    """Whether it is the path of Python source or of a notebook, and not a profile or a function."""
    if not isinstance(subject, str | os.PathLike) or "\n" in (text := os.fsdecode(subject)):
        return False
    if text.lower().endswith((".py", ".ipynb")):
        return True
    if os.path.isfile(text) and os.access(text, os.R_OK):  # noqa: PTH113 - Path would raise for a long text
        with Path(text).open("rb") as file:
            return re.match(rb"#!.*python", file.readline(200)) is not None
    return False


def checked_arguments(subject: object, args: Sequence[object] | None, positional: Sequence[object]) -> list[str]:
    if args and not is_a_script(subject):
        raise BadInput("Only a .py file or a notebook takes arguments.")
    words = args if isinstance(args, list | tuple) else [] if args is None else [None]
    if not all(isinstance(word, str | int | float | Path) for word in words) or (positional and is_a_script(subject)):
        raise BadInput(f'Give the arguments as in args=["--batch-size", "64"]; got {positional or args!r}.')
    return [str(each) for each in words]
