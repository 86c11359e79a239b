"""Failure modes of PyTorch's matrix products that lie in sizes, addresses and layouts."""

from __future__ import annotations

from tcwork.diagnosis import cards
from tcwork.diagnosis.failure_mode import Change, Report, change, failure_mode, padding, sign
from tcwork.diagnosis.kernel_names import has_narrow_loads
from tcwork.diagnosis.observation import Observation
from tcwork.experiments import Matmul
from tcwork.experiments.base import round_up
from tcwork.experiments.vocabulary import ITEM_BYTES

# Below both, a kernel is over in a few microseconds whatever it runs on.
_SMALL_OPERATIONS, _SMALL_BYTES = 2**25, 2**21
# Operations a byte. Tensor Cores need ten times this to outrun the memory of any card.
_LOW_INTENSITY = 20
_TRANSPOSE_B = change("Storing B transposed is paid once.", b_layout="col_major")


def _work_of_a_launch(seen: Observation) -> tuple[int, int]:
    """Operations and bytes."""
    m, n, k = seen["m"], seen["n"], seen["k"]
    products = 1 if seen["method"] == "loop" else seen["batch"]
    each = 8 if seen["dtype"].startswith("complex") else 2
    return products * each * m * n * k, products * (m * k + k * n + m * n) * ITEM_BYTES[seen["dtype"]]


def _is_small(seen: Observation) -> bool:
    operations, moved = _work_of_a_launch(seen)
    return operations < _SMALL_OPERATIONS and moved < _SMALL_BYTES


def _is_memory_bound(seen: Observation) -> bool:
    operations, moved = _work_of_a_launch(seen)
    return not _is_small(seen) and operations < _LOW_INTENSITY * moved


def _alignment_matters(seen: Observation) -> bool:
    """Whether this is large work for the kernels that load 16 bytes at a time."""
    is_allowed = seen["math_dtype"] != "tf32" or seen["tf32"]
    is_real = not seen["dtype"].startswith("complex") and seen["dtype"] != "fp64"
    is_large = not _is_small(seen) and not _is_memory_bound(seen)
    return bool(seen.may_have_run and is_allowed and is_real and is_large and seen.card_takes_dtype)


def _odd_lines(seen: Observation) -> list[str]:
    """The sizes that are lengths of contiguous lines of A, B or C, and no multiples of 16 bytes."""
    if "a_layout" in seen.facts:
        lines = {"n", "k" if seen["a_layout"] == "row_major" else "m", "n" if seen["b_layout"] == "row_major" else "k"}
    else:  # without strides, only the kernel's name says that any of them matters
        lines = set("mnk" if any(map(has_narrow_loads, seen.kernel_names)) else "")
    return [name for name in "mnk" if name in lines and seen[name] * ITEM_BYTES[seen["math_dtype"]] % 16]


@failure_mode(
    "operand-layout", "matmul", harm="slow", lesson="07",
    title="8-bit products want B column-major",
    cause="The 8-bit Tensor Core kernels need both operands contiguous along K: A row-major and B column-major, as "
    "in `a @ weight.T`. Otherwise fp8 is refused, and int8 is refused or gets a much slower kernel.",
    holds_on="Documented for Ada, Hopper and RTX 50. Measured on an H100.",
    reproducer=Matmul(dtype="fp8"),
    signs=[
        sign("Only multiplication of row-major and column-major|mat2 must be col_major",
             "The fp8 product wants A row-major and B column-major.", _TRANSPOSE_B),
        sign(r"NOT_SUPPORTED when calling cublasLtMatmul with transpose_mat1 0 [\w ]{0,200} abType 3 ",
             "cuBLAS refused an int8 product whose B is row-major.", _TRANSPOSE_B),
    ],
)  # fmt: skip
def operand_layout(seen: Observation) -> Report:
    if seen["dtype"] not in ("int8", "fp8") or not seen.card_takes_dtype:
        return None
    if not (seen.may_be_refused or (seen["dtype"] == "int8" and seen.may_have_run)):
        return None
    if seen["b_layout"] == "row_major":
        return f"B is row-major {seen['dtype']}.", [_TRANSPOSE_B]
    if seen["a_layout"] == "col_major":
        return f"A is column-major {seen['dtype']}.", [change("A must be copied.", a_layout="row_major")]
    return None


@failure_mode(
    "size-limit", "matmul", harm="refused", lesson="06",
    title="8-bit products take only some sizes",
    cause="`torch._int_mm` needs more than 16 rows, and N and K in multiples of 8. `torch._scaled_mm` needs N and K "
    "in multiples of 16. Both take single matrices, not batches.",
    holds_on="Every GPU that has these types: PyTorch checks it. Measured on an H100.",
    reproducer=Matmul(dtype="int8", b_layout="col_major", m=8),
    signs=[
        sign(r"size\(0\) needs to be greater than 16", "An int8 product has 16 rows or fewer.", padding(32)),
        sign("greater than 0 and a multiple of 8", "N or K of an int8 product is no multiple of 8.", padding(16)),
        sign(r"(?:mat[12]|self\.size).{0,40} divisible by 16",
             "N or K of an fp8 product is no multiple of 16.", padding(16)),
    ],
)  # fmt: skip
def size_limit(seen: Observation) -> Report:
    if seen["dtype"] not in ("int8", "fp8") or not seen.may_be_refused or not seen.card_takes_dtype:
        return None
    if seen["batch"] > 1 and seen["method"] != "loop":
        return f"The operands hold a batch of {seen['batch']}.", [change("One launch for each matrix.", method="loop")]
    if seen["dtype"] == "int8" and seen["m"] <= 16:
        return f"M = {seen['m']} is not above 16.", [padding(32)]
    multiple = 8 if seen["dtype"] == "int8" else 16
    if odd := [f"{name.upper()} = {seen[name]}" for name in "nk" if seen[name] % multiple]:
        return f"{' and '.join(odd)}: not a multiple of {multiple}.", [padding(16)]
    return None


@failure_mode(
    "unaligned-size", "matmul", harm="slow", lesson="06",
    title="Rows do not start on 16-byte boundaries",
    cause="Odd sizes do not switch Tensor Cores off. They force a kernel with narrow loads (`align1`, `align2` in "
    "its name), which cannot feed them. Only the lengths of contiguous lines matter: for a row-major A, M is free.",
    holds_on="cuBLAS 11 and later; before that, plain cores ran. Measured on an H100.",
    reproducer=Matmul(k=4095),
)  # fmt: skip
def unaligned_size(seen: Observation) -> Report:
    if "n" not in seen.facts:
        is_narrow = any(map(has_narrow_loads, seen.kernel_names))
        detail = "The kernel has narrow loads, so a row's length or an address is no multiple of 16 bytes."
        return (
            (detail, [padding(8 if seen.facts.get("math_dtype") not in ("int8", "fp8") else 16)]) if is_narrow else None
        )
    multiple, odd = 16 // ITEM_BYTES[seen["math_dtype"]], _odd_lines(seen)
    if not odd or not _alignment_matters(seen):
        return None
    grown = Change(
        {name: round_up(seen[name], multiple) for name in odd},
        "The model gets the larger size, which is paid once.",
    )
    sizes = " and ".join(f"{name.upper()} = {seen[name]}" for name in odd)
    return f"{sizes}: {seen['math_dtype']} wants multiples of {multiple}.", [
        padding(multiple),
        grown,
    ]


@failure_mode(
    "unaligned-address", "matmul", harm="slow", lesson="06",
    title="An operand does not start on a 16-byte boundary",
    cause="A slice of a larger buffer can start anywhere, and shapes and strides do not show it: test "
    "`tensor.data_ptr() % 16`. The library then takes a kernel with narrow loads, or refuses 8-bit types.",
    holds_on="cuBLAS 11 and later. Measured on an H100.",
    reproducer=Matmul(offset=1),
)  # fmt: skip
def unaligned_address(seen: Observation) -> Report:
    if not (_alignment_matters(seen) or (seen["dtype"] in ("int8", "fp8") and seen.may_be_refused)):
        return None
    size = ITEM_BYTES[seen["dtype"]]
    for operand, fact in (("A", "offset"), ("B", "b_offset")):
        if past := seen.facts.get(fact, 0) * size % 16:
            moved = change(f"Moving {operand}, with `.clone()`, is paid once.", offset=0)
            return f"{operand} starts {past} bytes past a boundary.", [moved]
    if _odd_lines(seen):
        return None
    packed = change("Copying the slice is paid once.", offset=0)
    if pitch := next((pitch for pitch in seen.facts.get("pitches", ()) if pitch * size % 16), None):
        return f"An operand is a slice, whose lines lie {pitch:,} elements apart.", [packed]
    if "offset" not in seen.facts and any(map(has_narrow_loads, seen.kernel_names)):
        return "The sizes are aligned and the kernel has narrow loads, which leaves the addresses.", [packed]
    return None


@failure_mode(
    "too-small", "matmul", "conv", "graph-matmul", "attention", "gemm", harm="slow", lesson="06",
    title="The work is too small for Tensor Cores to matter",
    cause="A launch costs the host several microseconds, and this work takes the GPU about as long, so a "
    "library may well pick plain cores. Casts add launches, so autocast can make the call slower. Gains come from "
    "fewer, larger calls.",
    holds_on="Every GPU. Measured on an H100.",
    reproducer=Matmul(m=96, n=96, k=96, batch=256, method="loop"),
)  # fmt: skip
def too_small(seen: Observation) -> Report:
    if seen.facts.get("rung", "cublas") != "cublas":
        return None  # our own kernels have no choice of cores
    if seen.operator != "matmul":
        is_passed_over = seen.verdict == "cuda-cores" and seen["operations"] < _SMALL_OPERATIONS
        return (f"The whole call is {seen['operations']:,} operations.", []) if is_passed_over else None
    if not (seen.may_have_run and _is_small(seen)):
        return None
    can_batch = seen["method"] == "loop" and seen["batch"] > 1 and seen["dtype"] not in ("int8", "fp8")
    detail = f"Each launch multiplies only {seen['m']} × {seen['k']} by {seen['k']} × {seen['n']}."
    return detail, [change(method="plain")] if can_batch else []


@failure_mode(
    "memory-bound", "matmul", harm="slow", lesson="06",
    title="Memory sets the pace, not arithmetic",
    cause="A thin product uses each loaded element only a few times, so Tensor Cores wait even where they run. "
    "Gains come from narrower types, or from more rows a call.",
    holds_on="Every GPU. Inputs that fit in the L2 cache look faster here than they would in a model.",
    reproducer=Matmul(m=1), is_limit=True,
)  # fmt: skip
def memory_bound(seen: Observation) -> Report:
    if seen.may_have_run and _is_memory_bound(seen):
        operations, moved = _work_of_a_launch(seen)
        return f"Operations for each byte moved: about {operations / moved:.2g}.", _fewer_bytes(seen)
    return None


def _fewer_bytes(seen: Observation) -> list[Change]:
    """Narrower inputs help where they, not the output, are most of the traffic."""
    if (seen["method"], seen["batch"]) != ("plain", 1) or seen["data"] not in ("random", "converted"):
        return []
    is_cast = seen.facts.get("autocast", "off") != "off"
    if seen["k"] < min(seen["m"], seen["n"]) or is_cast or not cards.has_tensor_cores(seen.device):
        return []
    cost = "Converting the inputs is paid once, and is in the error."
    if seen["dtype"] == "fp32":
        return [change(cost, dtype="fp16", data="converted")]
    takes_fp8 = cards.multiplies(seen.device, "fp8") and seen["n"] % 16 == seen["k"] % 16 == 0
    if seen["dtype"] in ("fp16", "bf16") and takes_fp8:
        return [change(cost, dtype="fp8", b_layout="col_major", data="converted")]
    return []
