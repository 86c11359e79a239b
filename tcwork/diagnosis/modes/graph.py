"""Failure modes of cuDNN's graph API and of attention."""

from __future__ import annotations

from tcwork.diagnosis.failure_mode import Change, Report, change, failure_mode, padding, sign
from tcwork.diagnosis.observation import Observation
from tcwork.experiments import Attention, GraphMatmul
from tcwork.experiments.presets import CHAINED, THIN_K
from tcwork.experiments.vocabulary import ITEM_BYTES

_SMALL_SHARED_MEMORY = ("sm_86", "sm_89", "sm_120")
_LET_CHOOSE = change(backend="auto")
_LET_HEURISTICS_CHOOSE = change("An engine that is compiled at run time takes about a second, once.", engine="A")


def _widest_element(seen: Observation) -> int:
    return 4 if seen.facts.get("scores_dtype") == "fp32" else ITEM_BYTES[seen["dtype"]]


def _tensors_fit(seen: Observation) -> bool:
    return bool(seen["alignment"] % _widest_element(seen) == 0)


def _has_ragged_rows(seen: Observation) -> bool:
    return bool(seen["k"] % 8 or seen["n"] % 8)


def _unchain(seen: Observation) -> list[Change]:
    changes = [change("The scores now pass through GPU memory.", path="split")]
    if seen["dtype"] != "fp32" and seen.device.capability >= (8, 0):
        changes.append(change("The SDPA node adds the scale and the softmax.", path="sdpa"))
    return changes


def _lone_matmul(seen: Observation) -> Report:
    if seen["rank"] != 3:
        return f"The tensors have rank {seen['rank']}, not 3.", [change(rank=3)]
    if seen.has_run and isinstance(seen["engine"], str) and _has_ragged_rows(seen) and seen.card_takes_dtype:
        return "No engine here takes rows that are no multiple of 16 bytes.", [padding(8)]
    return None


@failure_mode(
    "graph-alignment", "graph-matmul", "attention", harm="refused", lesson="02",
    title="The promised alignment is less than one element",
    cause="Every tensor of a graph carries a promise about its address, in bytes, and it must be a multiple of the "
    "element size. Fresh allocations keep a promise of 16, which also admits the most engines.",
    holds_on="Every GPU: the tensor descriptor checks it.",
    reproducer=GraphMatmul(alignment=1),
    signs=[
        sign("_ptrAlignment", "A tensor's alignment is missing, or less than its element.", change(alignment=16)),
    ],
)  # fmt: skip
def graph_alignment(seen: Observation) -> Report:
    if seen.may_be_refused and not _tensors_fit(seen):
        return f"Alignment {seen['alignment']}, for elements of {_widest_element(seen)} bytes.", [change(alignment=16)]
    return None


@failure_mode(
    "fixed-engine", "graph-matmul", harm="refused", lesson="02",
    title="A fixed engine index is a guess",
    cause="A graph has several engines, each with limits of its own, and index 0 promises nothing. The heuristics "
    "return only engines that accept the graph. Ask mode A, try each answer in turn, then ask FALLBACK.",
    holds_on="Measured on an H100. A V100 may have no engine for K = 1: there, pad K to 8 (from documentation).",
    reproducer=THIN_K,
    signs=[
        # The heuristics log the same words for every engine that they pass over.
        sign(r"^(?!.*(?:No engine|execution plans|HEUR)).*?(?:Engine \d+ is not enabled|The cublasLt engine returns "
             r"not supported|is_[ABC]_matrix_\d+bit_aligned)", "One engine refused the graph. If you chose it by "
             "index, let the heuristics choose; if they did, pad the rows to 16 bytes.",
             change(engine="A"), padding(8)),
    ],
)  # fmt: skip
def fixed_engine(seen: Observation) -> Report:
    if isinstance(seen["engine"], int) and seen.correct is False and _has_ragged_rows(seen):
        detail = f"Engine {seen['engine']} accepted rows that are no multiple of 16 bytes, and gave wrong numbers."
        return detail, [_LET_HEURISTICS_CHOOSE, padding(8)]
    if isinstance(seen["engine"], str) or not seen.may_be_refused or seen["rank"] != 3 or not _tensors_fit(seen):
        return None
    if not seen.has_run and seen["k"] > 1:
        return None
    changes = [_LET_HEURISTICS_CHOOSE]
    if _has_ragged_rows(seen):
        changes.append(padding(8))
    return (
        f"Engine {seen['engine']} does not take M = {seen['m']}, N = {seen['n']}, K = {seen['k']} in {seen['dtype']}.",
        changes,
    )


@failure_mode(
    "graph-pattern", "graph-matmul", "attention", harm="refused", lesson="04",
    title="No engine knows this graph",
    cause="cuDNN matches a graph against known patterns. The general one holds a single matmul of rank 3. Two "
    "chained matmuls match only an old attention engine: 16-bit types, head dimension 64, at most 512 tokens. "
    "No heuristic mode can supply an engine that does not exist.",
    holds_on="Measured on an H100 with cuDNN 9.19.",
    reproducer=CHAINED.replace(head_dim=128),
    signs=[
        sign("MHA needs hidden dims|Seq length > 512|MHA only supports", "The chained pattern's limits are broken.",
             change(path="split")),
        sign("SDPA .{0,20} requires SM80", "The SDPA node needs an Ampere card or later.", change(path="torch")),
        sign("NOT_SUPPORTED_GRAPH_PATTERN", "cuDNN has no engine for these operations in this arrangement."),
    ],
)  # fmt: skip
def graph_pattern(seen: Observation) -> Report:
    if not seen.may_be_refused:
        return None
    if seen.operator == "graph-matmul":
        return _lone_matmul(seen) if _tensors_fit(seen) else None
    if seen["path"] == "sdpa" and seen.device.capability < (8, 0):
        return f"The SDPA node has no engine for {seen.device.arch}.", [change(path="torch")]
    if seen["path"] != "chained" or not _tensors_fit(seen):
        return None
    limits = {
        f"head dimension {seen['head_dim']}": seen["head_dim"] != 64,
        f"{seen['seq']} tokens": seen["seq"] > 512,
        "fp32 tensors": _widest_element(seen) == 4,
        f"architecture {seen.device.arch}": seen.device.capability < (8, 0),
    }
    if broken := [limit for limit, is_broken in limits.items() if is_broken]:
        return f"The chained pattern does not take {' or '.join(broken)}.", _unchain(seen)
    return None


@failure_mode(
    "graph-strides", "attention", harm="refused", lesson="04",
    title="Kᵀ must be a view, not a copy",
    cause="The attention engine wants stride 1 along the summed dimension of both Q and Kᵀ. Exchanging K's last two "
    "dimensions together with their strides gives that. Packed row-major strides for Kᵀ do not.",
    holds_on="Measured on an H100 with cuDNN 9.19.",
    reproducer=CHAINED.replace(k_layout="packed"),
    signs=[
        sign("Stride for the contracting dim", "Q or Kᵀ is not contiguous along the sum.", change(k_layout="swapped")),
    ],
)  # fmt: skip
def graph_strides(seen: Observation) -> Report:
    if seen["path"] == "chained" and seen["k_layout"] == "packed" and seen.may_be_refused and _tensors_fit(seen):
        return "Kᵀ has packed row-major strides.", [change(k_layout="swapped")]
    return None


@failure_mode(
    "shared-memory", "attention", harm="refused", lesson="04",
    title="The kernel needs more shared memory than the card has",
    cause="The one engine for chained matmuls was built for the A100 and H100. GeForce cards, the A10, L4 and L40 "
    "offer a block 99 KiB. Virtual or stored scores, reordering, alignment and heuristic mode change nothing.",
    holds_on="cuDNN 9.19's own answer about sm_86, sm_89 and sm_120; not a run on such cards.",
    reproducer=CHAINED.replace(target_arch="sm_86"),
    signs=[
        sign("request for shared memory is exceeding|NOT_SUPPORTED_SHARED_MEMORY|smem_exceed_arch_limit",
             "The engine's kernel does not fit this card.", change(path="split")),
    ],
)  # fmt: skip
def shared_memory(seen: Observation) -> Report:
    if seen["path"] != "chained" or not seen.may_be_refused:
        return None
    arch = seen.device.arch if seen["target_arch"] == "native" else seen["target_arch"]
    if "shared memory" in seen.error_text if seen.has_run else arch in _SMALL_SHARED_MEMORY:
        return f"The chained graph does not fit an {arch} card.", _unchain(seen)
    return None


@failure_mode(
    "head-dim", "attention", harm="refused", lesson="04",
    title="The head dimension is no multiple of 8",
    cause="Fused attention kernels load 16 bytes at a time along the head dimension. Zeros added to Q, K and V "
    "change nothing, as long as the scale stays that of the true dimension.",
    holds_on="Documented from Ampere on. Measured on an H100.",
    reproducer=Attention(head_dim=60),
    signs=[
        sign("(?:hidden_dim|head_dim|head_size\\w*) (?:should|must) be (?:a )?multiple of 8"
             "|requires last dimension of inputs to be divisible by", "A fused kernel refused the head dimension.",
             padding(8)),
    ],
)  # fmt: skip
def head_dim(seen: Observation) -> Report:
    is_strict = seen["path"] == "sdpa" or seen["backend"] in ("efficient", "cudnn")
    if is_strict and seen["head_dim"] % 8 and seen["dtype"] != "fp32" and seen.may_be_refused:
        return f"Head dimension {seen['head_dim']}.", [padding(8)]
    return None


@failure_mode(
    "attention-backend", "attention", harm="slow", lesson="04",
    title="No fused attention kernel is allowed to run",
    cause="Flash attention takes 16-bit types and no mask tensor; cuDNN's kernel takes 16-bit types. Force a back "
    "end that cannot run, and the call raises. The math back end always runs, but stores every score in fp32.",
    holds_on="Fused kernels are documented from Ampere on. Measured on an H100.",
    reproducer=Attention(path="torch", backend="flash", mask="tensor"),
    signs=[
        sign("does not support non-null attn_mask", "Flash attention was given a mask tensor.", change(mask="causal"),
             _LET_CHOOSE),
        sign("to all be of dtype: .Half, BFloat16|FlashAttention only supports? fp16",
             "A fused kernel was given a type that it does not take.", change(dtype="fp16"), _LET_CHOOSE),
        sign("FlashAttention only supports Ampere|Flash attention only supports gpu architectures",
             "Flash attention does not run on this card.", _LET_CHOOSE),
        sign("not compiled with (?:flash|memory efficient) attention", "This build of PyTorch lacks that back end.",
             _LET_CHOOSE),
        sign("(?:Flash|Memory efficient|cuDNN)(?: attention)? kernel not used because", "PyTorch passed over a fused "
             "back end. The next warning gives its reason.", _LET_CHOOSE),
        sign(r"No available kernel\. +Aborting|No viable backend for scaled_dot", "Every permitted back end refused. "
             "The warnings before the error give the reasons.", _LET_CHOOSE),
    ],
)  # fmt: skip
def attention_backend(seen: Observation) -> Report:
    backend = seen["backend"]
    if seen.may_be_refused and backend in ("flash", "cudnn"):
        if seen["dtype"] == "fp32":
            return f"The {backend} back end is forced with fp32.", [_LET_CHOOSE]
        if backend == "flash" and seen["mask"] == "tensor":
            return "Flash attention is forced with a mask tensor.", [change(mask="causal"), _LET_CHOOSE]
    if seen.has_run and seen.may_be_refused and backend != "auto" and not head_dim(seen):
        return f"The {backend} back end is forced, and does not take this call.", [_LET_CHOOSE]
    if backend == "math" and seen.may_have_run:
        return "The math back end is forced.", [_LET_CHOOSE]
    if seen.has_run and seen.may_have_launched("softmax", "SoftMax"):
        is_ragged = seen.facts.get("head_dim", 0) % 8
        return "PyTorch fell back to the math back end.", [change(pad_to=8)] if is_ragged else []
    return None
