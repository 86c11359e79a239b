"""Finds the kernel in each line of pasted text. Nothing else of a line is kept, since it may hold a secret."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from tcwork.diagnosis import name_grammar as grammar
from tcwork.diagnosis.kernel_names import own_name, verdict_by_name

_MICROSECONDS = {"ns": 1e-3, "us": 1.0, "µs": 1.0, "μs": 1.0, "ms": 1e3, "s": 1e6}
_TIME = re.compile(r"(\d+(?:[.,]\d+)?) ?(ns|[uµμ]s|ms|s)")
_CELL = re.compile(r'"([^"]*)"?|((?:(?!\s\s)[^"|\t;])+)')
_FIGURES = re.compile(r"(?:GPU activities:)?(?:[\s,]*\d[\d.,]*(?: ?(?:%|ns|[uµμ]s|ms|s))?(?=[\s,]|$))*[\s,]*")
_CXX = re.compile(r"void [\w(]|std::enable_if<|_Z[N\d]\w|[\w:]+<[^=]")
_HOST = re.compile(r"aten::|autograd::|torch::|c10d?::|cu(?:da)?[A-Z]|cudnn[A-Z]|cublas[A-Z]|CU\w+_|Mem(?:cpy|set) ")
# Enough to be taken out of the middle of a sentence.
_UNMISTAKABLE = re.compile(
    r"\b(?:(?:maxwell|volta|turing|ampere)_\w*(?:gemm|cudnn)|sm\d+_xmma|nvjet|cutlass(?:3x)?_(?:\d|sm|tensorop)\w*?"
    r"|cudnn_generated|fmha_cutlass[FB]|triton_(?:poi|red|per|tem))_\w+"
)
_LONGEST_LINE = 20_000


class KernelLine(NamedTuple):
    name: str
    gpu_us: float | None = None


def kernel_lines(text: str) -> list[KernelLine]:
    found: list[KernelLine | str] = []  # a bare word may be a kernel, if it stands among kernels
    header: Sequence[str] = ()
    is_source = False
    for number, whole in enumerate(text.splitlines(), 1):
        line = whole[:_LONGEST_LINE].lstrip(" \t>`").rstrip(" \t`")
        # The line after a traceback's frame is the user's code.
        was_frame, is_source = is_source, bool(re.match(r'File ".*", line \d+', line))
        cells = _cells(line)
        if "Name" in cells or "Total Time (ns)" in line:
            header = cells
        elif was_frame or is_source:
            continue
        elif name := _name_in(line, cells, is_in_table=bool(header)):
            found.append(KernelLine(name, _time_in(line, cells, header)))
        elif re.fullmatch(r"[A-Za-z_]\w*(?:\(.*)?", line) and not _HOST.match(line):
            found.append(f"(line {number})")
    certain = [entry for entry in found if isinstance(entry, KernelLine)]
    if 2 * len(certain) <= sum(bool(line.strip()) for line in text.splitlines()):
        return certain
    return [entry if isinstance(entry, KernelLine) else KernelLine(entry) for entry in found]


def _cells(line: str) -> list[str]:
    return [cell for quoted, bare in _CELL.findall(line) if (cell := (quoted or bare).strip(" ,"))]


def _name_in(line: str, cells: Sequence[str], *, is_in_table: bool) -> str | None:
    is_row = is_in_table and any(char.isdigit() for char in line) and (len(cells) > 2 or line.count(",") > 2)
    for cell in cells:
        figures = _FIGURES.match(cell)
        name = _whole_name(cell[figures.end() if figures else 0 :])
        if name and not _HOST.match(name) and _is_kernel(name, is_row):
            return name
    match = _UNMISTAKABLE.search(line)
    return match[0] + "..." * line.startswith(("...", "…"), match.end()) if match else None


def _whole_name(cell: str) -> str | None:
    """The name with which the cell starts, if only figures follow it."""
    start = re.match(r"(?:void )?(?:\(anonymous namespace\)::)?[A-Za-z_][\w:]*", cell)
    if not start:
        return None
    depth, end = 0, len(cell)
    for at in range(start.end(), len(cell)):
        depth += (cell[at] in "<(") - (cell[at] in ">)")
        if depth == 0 and cell[at] in " ," and not cell[:at].endswith("::type"):
            end = at
            break
    name, rest = cell[:end], cell[end:]
    is_all = re.fullmatch(r"[\d\s.,%x()]*(?:(?:ns|[uµμ]s|ms|s)\b[\d\s.,%]*)*(?:Context \d.*)?", rest[:400])
    return name if is_all and re.fullmatch(r"[\w\s:<>(),*&#{}\[\]!.…=+-]+", name) else None


def _is_kernel(name: str, is_row: bool) -> bool:
    own = own_name(name)
    if "=" in re.sub(r"<.*", "", name) or "." in own:
        return False  # an assignment, or Python
    if re.search(r"Desc\b|^nvcuda::", name):
        return False  # a check in cuDNN's log, or a compiler's complaint
    if _CXX.match(name) or (re.search(r"[kK]ernel\w*$", own) and own.lower() not in ("kernel", "kernels")):
        return True
    is_compound = "::" in own or "_" in own.strip("_") or re.search(r"[a-z][A-Z]|\d", own)
    is_known = verdict_by_name(name) != "unknown" or (is_row and ("::" in own or grammar.PRODUCT.search(own)))
    return bool(is_compound and is_known and not own.isupper())


def _time_in(line: str, cells: Sequence[str], header: Sequence[str]) -> float | None:
    """The kernel's total time, in the tables of PyTorch, Nsight Systems and nvprof."""
    if column := next((header.index(title) for title in ("Self CUDA", "Self GPU") if title in header), None):
        return _duration(cells[column]) if len(cells) > column else None
    if any("Total Time (ns)" in title for title in header):
        figures = cells if len(header) > 1 else re.findall(r'"([^"]*)"', line) if line[0] == '"' else line.split(",")
        digits = re.sub(r"[,.\s']", "", figures[1]) if len(figures) > 1 else ""
        return int(digits) / 1e3 if digits.isdecimal() and len(digits) < 20 else None
    return next(filter(None, map(_duration, line.split())), None) if "Time(%)" in "".join(header) else None


def _duration(text: str) -> float | None:
    match = _TIME.fullmatch(text)
    return float(match[1].replace(",", ".")) * _MICROSECONDS[match[2]] if match else None
