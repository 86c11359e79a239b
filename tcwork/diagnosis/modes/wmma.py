"""Failure modes of WMMA kernels. Nothing checks these rules at run time, so a right answer does not clear them."""

from __future__ import annotations

import dataclasses

from tcwork.diagnosis import cards
from tcwork.diagnosis.failure_mode import Change, Report, change, failure_mode, sign
from tcwork.diagnosis.observation import Observation
from tcwork.experiments import Wmma
from tcwork.experiments.base import round_up
from tcwork.experiments.vocabulary import ITEM_BYTES
from tcwork.experiments.wmma import TILES

_LARGE_OPERATIONS = 2**30
_BUSY_BLOCK = 512  # threads; one such block keeps a multiprocessor busy, so a second one has to wait
_LOW_FILL = 0.75


def _incomplete_fragment(*, has_its_shape: bool) -> str:
    """A pattern for the compiler's complaint about a fragment whose shape is, or is not, one of its type's."""
    types = {"fp16": "half", "bf16": "bfloat16", "tf32": "tf32", "fp64": "double", "int8": "char"}
    cases = (
        rf"(?{'=' if has_its_shape else '!'}(?:{'|'.join(TILES[dtype]).replace('x', ', ')}),)[\d, ]+[\w: ]*{name}"
        for dtype, name in types.items()
    )
    return rf"incomplete type .{{0,60}}matrix_[ab], (?:{'|'.join(cases)})"


def _undefined(seen: Observation, detail: str, fix: Change) -> Report:
    if seen.status == "refused":
        return None
    if seen.correct:
        luck = "All-ones input hides it." if seen.facts.get("data") == "ones" else "The numbers are right only by luck."
        detail = f"{detail} {luck}"
    return detail, [fix]


@failure_mode(
    "wmma-headers", "wmma", harm="refused", lesson="05",
    title="The compiler cannot find crt/mma.h",
    cause="`mma.h` comes with the CUDA runtime's wheel, but includes a file from the compiler's: `nvidia-cuda-crt` "
    "for CUDA 13, `nvidia-cuda-nvcc-cu12` for CUDA 12. Install it, and pass its include folder with `-I`.",
    holds_on="Any GPU, where CUDA comes from pip wheels.",
    reproducer=Wmma(crt_headers=False),
    signs=[
        sign(r"(?:cannot|could not) open .{0,20}crt/mma\.h|crt/mma\.h: No such",
             "The header is not on the include path."),
    ],
)  # fmt: skip
def wmma_headers(seen: Observation) -> Report:
    if "crt/mma.h" in seen.error_text if seen.has_run else not seen["crt_headers"]:
        changes = [] if seen.facts.get("crt_headers", True) else [change(crt_headers=True)]
        return "The header is not on the include path.", changes
    return None


@failure_mode(
    "wmma-arch", "wmma", harm="refused", lesson="05",
    title="This architecture has no such fragment",
    cause='Fragment types are declared only for architectures that have them, so the compiler says "incomplete '
    'type". int8 needs sm_72; bf16, tf32 and fp64 need sm_80.',
    holds_on="From documentation, and checked with the compiler.",
    reproducer=Wmma(dtype="bf16", target_arch="sm_75"),
    signs=[
        sign(_incomplete_fragment(has_its_shape=True),
             "The fragment's shape is right, so the target architecture lacks its type.", change(dtype="fp16")),
        sign(r"(?:m\d+n\d+k\d+|mma|ldmatrix)\S{0,40} (?:requires|not supported on) \.target",
             "The instruction is newer than the architecture that was compiled for: pass `-arch`."),
        sign(r"must be a namespace name.{0,30}nvcuda|nvcuda\W{0,3} is undefined",
             "`mma.h` declares nothing below sm_70: include it, and pass `-arch`."),
    ],
)  # fmt: skip
def wmma_arch(seen: Observation) -> Report:
    target, device = seen.facts.get("target_arch", "native"), seen.device
    if target != "native":
        asked = dataclasses.replace(device, capability=divmod(int(target.removeprefix("sm_")), 10))
        device = min(device, asked, key=lambda card: card.capability)
    if seen.may_be_refused and not cards.compiles(device, seen["dtype"]):
        changes = [change("The inputs become fp16.", dtype="fp16")] if cards.compiles(device, "fp16") else []
        return f"{device.arch} has no {seen['dtype']} fragments.", changes
    return None


@failure_mode(
    "wmma-tile", "wmma", harm="refused", lesson="05",
    title="This type has no fragment of this shape",
    cause='Each type has fixed shapes, and any other is an "incomplete type": 16x16x16, 32x8x16 or 8x32x16 for '
    "fp16, bf16 and int8; 16x16x8 for tf32; 8x8x4 for fp64.",
    holds_on="Every GPU.",
    reproducer=Wmma(tile="8x8x4"),
    signs=[
        sign(_incomplete_fragment(has_its_shape=False),
             "That type has no fragment of that shape.", change(tile="auto")),
    ],
)  # fmt: skip
def wmma_tile(seen: Observation) -> Report:
    if seen.may_be_refused and seen["tile"] not in TILES[seen["dtype"]]:
        return f"There is no {seen['tile']} fragment of {seen['dtype']}.", [change(tile="auto")]
    return None


@failure_mode(
    "wmma-alignment", "wmma", harm="wrong", lesson="05",
    title="A tile does not start on a 32-byte boundary",
    cause="`load_matrix_sync` reads several elements at once, and requires an address that is a multiple of 32 "
    "bytes. A misaligned read kills the CUDA context: every later call in that process fails.",
    holds_on="Documented for every GPU. On an H100, 4 bytes off still ran, and 2 bytes off faulted.",
    reproducer=Wmma(offset=1),
    signs=[
        sign("ERROR_MISALIGNED_ADDRESS|cudaErrorMisalignedAddress|wmma.{0,2000}misaligned address",
             "Some kernel made a wide access at an address that is no multiple of its width. "
             "In WMMA code that is a tile's pointer; `compute-sanitizer` names the kernel.", change(offset=0)),
    ],
)  # fmt: skip
def wmma_alignment(seen: Observation) -> Report:
    past = seen["offset"] * ITEM_BYTES[seen["dtype"]] % 32
    return _undefined(seen, f"A starts {past} bytes past a boundary.", change(offset=0)) if past else None


@failure_mode(
    "wmma-ldm", "wmma", harm="wrong", lesson="05",
    title="The row pitch is no multiple of 16 bytes",
    cause="`ldm` is the distance between rows, in elements, and must come to a multiple of 16 bytes. The compiler "
    "relies on that when it computes addresses, so an odd pitch reads the wrong elements without any error.",
    holds_on="Documented for every GPU. Measured on an H100.",
    reproducer=Wmma(ldm=17),
)  # fmt: skip
def wmma_ldm(seen: Observation) -> Report:
    multiple = 16 // ITEM_BYTES[seen["dtype"]]
    if not seen["ldm"] % multiple:
        return None
    fix = change("Storing A with the wider pitch is paid once.", ldm=round_up(seen["ldm"], multiple))
    return _undefined(seen, f"ldm = {seen['ldm']}; {seen['dtype']} needs a multiple of {multiple}.", fix)


@failure_mode(
    "wmma-partial-warp", "wmma", harm="wrong", lesson="05",
    title="A warp is incomplete",
    cause="A fragment is spread over the registers of all 32 threads of a warp. If some are missing, so are their "
    "parts of A, B and the product. No error is raised.",
    holds_on="Every GPU. Measured on an H100.",
    reproducer=Wmma(threads=16),
)  # fmt: skip
def wmma_partial_warp(seen: Observation) -> Report:
    if not seen["threads"] % 32:
        return None
    detail = f"A block of {seen['threads']} threads ends in a warp of {seen['threads'] % 32}."
    return _undefined(seen, detail, change(threads=round_up(seen["threads"], 32)))


@failure_mode(
    "wmma-layout", "wmma", harm="wrong", lesson="05",
    title="A fragment's layout is not the data's",
    cause="The layout in a fragment's type says how to read memory; it converts nothing. A RawKernel gets a bare "
    "pointer and ignores strides, so a mismatch multiplies the transpose. Test with random values, never with ones.",
    holds_on="Every GPU. Measured on an H100.",
    reproducer=Wmma(a_layout="col_major"),
)  # fmt: skip
def wmma_layout(seen: Observation) -> Report:
    stored = seen["data_layout"]
    wrong = [name for name in ("a_layout", "b_layout") if stored not in ("as_declared", seen[name])]
    if not wrong:
        return None
    operands = " and ".join(name[0].upper() for name in wrong)
    detail = f"{operands}: stored `{stored}`, read as `{seen[wrong[0]]}`."
    return _undefined(seen, detail, Change(dict.fromkeys(wrong, stored)))


@failure_mode(
    "wmma-edge", "wmma", harm="wrong", lesson="05",
    title="The arrays are smaller than the tiles that are loaded",
    cause="WMMA loads and stores whole tiles and checks no bounds. With arrays that end inside a tile, it takes "
    "whatever follows them for data, and writes past the output. Pad with zeros up to whole tiles.",
    holds_on="Every GPU. Shown here inside larger buffers, so that nothing else is overwritten.",
    reproducer=Wmma(m=4, n=4, k=4, pad_edges=False),
)  # fmt: skip
def wmma_edge(seen: Observation) -> Report:
    tile = map(int, seen["tile"].split("x"))
    is_ragged = any(seen[name] % extent for name, extent in zip("mnk", tile, strict=True))
    if seen["pad_edges"] or not is_ragged:
        return None
    detail = f"{seen['m']}x{seen['n']}x{seen['k']} is not made of whole {seen['tile']} tiles."
    return _undefined(seen, detail, change("Storing the arrays padded is paid once.", pad_edges=True))


@failure_mode(
    "quantization", "wmma", harm="slow", lesson="06",
    title="The last tile or the last wave is mostly empty",
    cause="Work comes in whole tiles, and blocks run in waves across the multiprocessors. One row too many costs a "
    "whole tile, and one block too many a whole wave. Smaller tiles and blocks make the steps smaller. On Hopper, "
    "cuBLAS hides most of this by fitting the tile to the shape.",
    holds_on="Any kernel with a fixed tile, on every GPU. Measured on an H100.",
    reproducer=Wmma(m=2128, n=512, k=2048, threads=1024),
)  # fmt: skip
def quantization(seen: Observation) -> Report:
    if not seen.may_have_run or seen["operations"] < _LARGE_OPERATIONS or not seen.card_takes_dtype:
        return None
    blocks, units = seen["blocks"], seen.device.multiprocessors
    if seen["threads"] >= _BUSY_BLOCK and blocks < _LOW_FILL * round_up(blocks, units):
        detail = f"{blocks} blocks on {units} multiprocessors: the last wave holds {blocks % units}."
        return detail, [change(threads=128)]

    def fill(tile: str) -> float:
        rows, columns, _ = map(int, tile.split("x"))
        return float(seen["m"] * seen["n"] / (round_up(seen["m"], rows) * round_up(seen["n"], columns)))

    if fill(seen["tile"]) >= _LOW_FILL:
        return None
    best = max(TILES[seen["dtype"]], key=fill)
    changes = [change(tile=best)] if fill(best) > fill(seen["tile"]) else []
    return f"C fills only {fill(seen['tile']):.0%} of its {seen['tile']} tiles.", changes
