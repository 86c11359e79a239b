"""Field declarations. One declaration yields the parser, the widget and the recording key."""

from __future__ import annotations

import dataclasses
import difflib
import operator
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from tcwork.errors import BadInput
from tcwork.experiments.vocabulary import ARCHITECTURES, BOOLEANS, Spellings, canonical, dtypes

Value = int | str | bool
Condition = Callable[[Any], bool]
LARGEST_SIZE = 2**31 - 1  # the libraries take sizes as 32-bit integers


@dataclass(frozen=True)
class Spec:
    control: Literal["size", "choice", "flag", "text"]
    label: str
    help: str
    read: Callable[[object], Value | None]  # None: not acceptable
    allowed: str
    options: tuple[Value, ...] = ()
    when: Condition | None = None  # the field has no effect unless this holds
    captions: tuple[str, ...] = ()  # of the options, in a menu
    aliases: tuple[str, ...] = ()  # other spellings, which a typing mistake may be nearer to

    def parse(self, name: str, value: object) -> Value:
        parsed = self.read(value)
        if parsed is None:
            hint = suggestion(value, (*self.aliases, *self.options)) if self.control == "choice" else ""
            if name == "dtype" and canonical(value, dtypes("tf32")):
                hint = " TF32 is a way to multiply fp32, not to store it: give dtype=fp32, with tf32=True for PyTorch."
            if name == "target_arch":
                known = canonical(value, ARCHITECTURES)
                hint = f" That is {known}, which cannot be asked about here." if known else ""
            raise BadInput(f"{name} must be {self.allowed}; got {value!r}.{hint}")
        return parsed


def suggestion(typed: object, known: Iterable[object]) -> str:
    by_lower_case = {str(name).lower(): name for name in known}
    text = str(typed).strip().lower()
    words = [word for word in re.split(r"[\W_]+", text) if word in by_lower_case and len(word) > 2]
    close = words or difflib.get_close_matches(text, by_lower_case, n=1)
    return f" Did you mean {by_lower_case[close[0]]}?" if close else ""


def whole_number(value: object) -> int | None:
    if isinstance(value, bool):
        return None
    if isinstance(value, float):
        return int(value) if value.is_integer() else None
    if isinstance(value, str):
        text = value.strip()
        # A separator must group thousands: "1,5" may be a decimal, and is not read as 15.
        is_number = re.fullmatch(r"[0-9]{1,30}|[0-9]{1,3}([,_][0-9]{3}){1,9}", text)
        return int(re.sub("[,_]", "", text)) if is_number else None
    try:
        return operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        return None


def parse_pairs(text: str) -> dict[str, str]:
    """From words such as `m=4096`, or pasted as `M = 4096, N = 32`. A bare `4096x32x1` is M×N×K."""
    text = re.sub(r"=\s+", "=", text)  # else the value in `tile= 32x8x16` would be read as a shape
    text = re.sub(r"(?<!\S)" + r"\s*[xX×]\s*".join([r"(-?\d[\d,_]*)"] * 3) + r"(?![^\s;])", r"m=\1 n=\2 k=\3", text)
    before, *parts = re.split(r"(?:^|[\s,;]+)([A-Za-z_][\w-]*)\s*=", text.strip())
    if before:
        raise BadInput(f"Give fields as name=value, or the sizes of a product as MxNxK; got {before!r}.")
    pairs: dict[str, str] = {}
    for typed, value in zip(parts[::2], parts[1::2], strict=True):
        name = typed.lower().replace("-", "_")
        if name in pairs:
            raise BadInput(f"{name} is given twice: {pairs[name]!r} and {value!r}.")
        pairs[name] = value.strip(" ,;")
    return pairs


def size(
    default: int,
    label: str,
    help: str,
    *,
    least: int = 1,
    most: int = LARGEST_SIZE,
    when: Condition | None = None,
) -> Any:
    def read(value: object) -> int | None:
        number = whole_number(value)
        return number if number is not None and least <= number <= most else None

    return _field(default, Spec("size", label, help, read, f"a whole number from {least} to {most:,}", (), when))


def choice(
    default: Value,
    label: str,
    help: str,
    spellings: Spellings,
    *,
    when: Condition | None = None,
    any_index: bool = False,
) -> Any:
    """One of `spellings`; names made of digits become ints. `any_index` admits unlisted ints too."""

    def typed(name: str) -> Value:
        return int(name) if name.isdigit() else name

    def read(value: object) -> Value | None:
        if isinstance(value, str) and value in spellings:
            return typed(value)
        if (name := canonical(value, spellings)) is not None:
            return typed(name)
        index = whole_number(value) if any_index else None
        return index if index is not None and 0 <= index <= LARGEST_SIZE else None

    allowed = "one of " + ", ".join(spellings) + (" or a larger index" if any_index else "")
    captions = tuple(f"{name} {others}".strip() if name.isdigit() else name for name, others in spellings.items())
    options, aliases = tuple(map(typed, spellings)), tuple(" ".join(spellings.values()).split())
    return _field(default, Spec("choice", label, help, read, allowed, options, when, captions, aliases))


def flag(default: bool, label: str, help: str, *, when: Condition | None = None) -> Any:
    def read(value: object) -> bool | None:
        if isinstance(value, bool):
            return value
        name = canonical(value, BOOLEANS)
        return None if name is None else name == "true"

    return _field(default, Spec("flag", label, help, read, "true or false", (False, True), when))


def text(label: str, help: str) -> Any:
    return _field("", Spec("text", label, help, lambda value: value if isinstance(value, str) else None, "text"))


def _field(default: Value, spec: Spec) -> Any:
    return dataclasses.field(default=default, metadata={"spec": spec})
