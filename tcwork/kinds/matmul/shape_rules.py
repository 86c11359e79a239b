"""Failure modes of matmuls caused by sizes, addresses and layouts."""

from __future__ import annotations

from dataclasses import replace

from tcwork.diagnosis.changes import TRANSPOSE_B, loop_over_batch, pad_operands
from tcwork.diagnosis.failure_mode import Change, change, padding
from tcwork.diagnosis.observation import Observation
from tcwork.diagnosis.rules import Answer, Diagnosis, failure_mode
from tcwork.kinds.matmul.experiment import Matmul
from tcwork.kinds.matmul.observation import SMALL_OPERATIONS, MatmulObservation
from tcwork.kinds.matmul.scaling_rules import converts_in_each_call
from tcwork.model import gpus
from tcwork.model.dtypes import DTYPES, LOAD_BYTES
from tcwork.model.experiment import describe_sizes, not_multiples, round_up, rounded_up
from tcwork.model.gpus import ADA, HOPPER

_CLONE_LINE = "x = x.clone(memory_format=torch.contiguous_format)  # for the operand that is a slice"
# Autocast would still read the fp32 weights, and converting the model itself would round them for good.
_HALF_COPY_LINES = """\
import copy
half_model = copy.deepcopy({model}).half()  # for inference only; cast its input too"""
_VOCABULARY_LINES = """\
{model}.resize_token_embeddings({new})  # before making the optimizer
if {model}.can_generate():  # the tokenizer lacks the new tokens, so they must never be sampled
    suppressed_tokens = {model}.generation_config.suppress_tokens or []
    {model}.generation_config.suppress_tokens = [*suppressed_tokens, *range({old}, {new})]"""
_LORA_LINES = """\
lora_config.r = {new}  # was {old}; before get_peft_model
lora_config.lora_alpha *= ({new} / {old}) ** (0.5 if lora_config.use_rslora else 1)  # keeps the adapters' scale"""
_VOCABULARY_MULTIPLE = _TILE_MULTIPLE = 64
_WIDER_PADDING = "Padding to 8 was measured on an H100. Other GPUs can gain by a multiple of 64, so time that too."
_SLOW_ON_ADA = "On an RTX 4090, sizes of 16n + 8 were reported to be slower than odd ones, so go to a multiple of 16."
_COPY_COSTS_MORE = "Do not pad in each call: the copy moves more bytes than so skinny a matmul does."
_WHICH_SIZE = (
    "The kernel has narrow loads, so a leading dimension or an address is not a multiple of 16 bytes. Its name does "
    "not show which. Print each operand's shape, `stride()` and `data_ptr() % 16`: padding helps only an odd size."
)
_LAUNCH_US = 10  # a kernel this short spends most of its time starting and ending


def _pad(seen: MatmulObservation, multiple: int) -> Change:
    """Pads each operand in a way that keeps its layout."""
    if seen.scale_per != "none":
        return change("Each operand is padded where it is scaled, so B only once.", pad_to=multiple)
    more_m, more_n, more_k = (round_up(size, multiple) - size for size in seen.sizes.values())
    has_layouts = seen.knows(MatmulObservation.a_layout)
    if has_layouts and seen.a_layout == "row_major" and seen.dtype != "int8":
        more_m = 0
    lines = []
    if more_n and seen.bias:
        lines.append(f"bias = F.pad(bias, (0, {more_n}))")
    if more_m or more_k:
        lines.append(_pad_operand("a", more_m, more_k, has_layouts and seen.a_layout == "col_major"))
    if more_k or more_n:
        lines.append(_pad_operand("b", more_k, more_n, has_layouts and seen.b_layout == "col_major"))
    crop = f"; keep [..., :{seen.m}, :{seen.n}] of the result" if more_m or more_n else ""
    return padding(multiple, "\n".join(lines) + f"  # or build the layer that size{crop}")


def _pad_operand(name: str, rows: int, columns: int, is_column_major: bool) -> str:
    if is_column_major:
        return f"{name} = F.pad({name}.mT, (0, {rows}, 0, {columns})).mT"
    return f"{name} = F.pad({name}, (0, {columns}, 0, {rows}))"


def _alignment_matters(seen: MatmulObservation) -> bool:
    """Whether this is large work for the kernels that load 16 bytes at a time."""
    is_allowed = seen.math_dtype != "tf32" or seen.tf32
    is_real = not seen.dtype.startswith("complex") and seen.dtype != "fp64"
    # A library may have a good kernel for such a shape, whatever its alignment.
    if seen.has_run and (seen.is_thin or _only_int32_rows_are_odd(seen)):
        is_slowed = (seen.has_narrow_loads or _is_slow_on_cuda_cores(seen)) and not seen.is_small
    else:
        is_slowed = not seen.is_small and (not seen.is_thin or min(seen.m, seen.n, seen.k) > 1)
    return seen.may_have_run and is_allowed and is_real and is_slowed and seen.gpu_takes_dtype


def _is_slow_on_cuda_cores(seen: MatmulObservation) -> bool:
    """Whether a few rows got a kernel for vectors, which falls behind the memory as rows are added."""
    has_rows = min(seen.m, seen.n, seen.k) > 1 and DTYPES[seen.math_dtype].bits == 16
    is_slow = seen.is_far_from_the_bandwidth and seen.us_per_launch >= _LAUNCH_US
    return has_rows and seen.verdict == "cuda-cores" and is_slow


def _only_int32_rows_are_odd(seen: MatmulObservation) -> bool:
    """Whether only the output has odd rows, as when N is odd and B is column-major."""
    is_column_major = seen.knows(MatmulObservation.b_layout) and seen.b_layout == "col_major"
    return seen.dtype == "int8" and is_column_major and set(seen.odd_leading_dimensions) == {"n"}


def _larger_layer(seen: MatmulObservation, odd: dict[str, int]) -> Change | None:
    """The change that enlarges the user's own layer, if the odd sizes are that layer's."""
    place, multiple = seen.place, 16 if _has_slow_multiples_of_8(seen) else 8
    if not place.features or not set(odd.values()) <= set(place.features):
        return None
    inputs, outputs = place.features
    if place.role == "vocabulary" and set(odd.values()) == {outputs}:
        multiple = _VOCABULARY_MULTIPLE
        line = _VOCABULARY_LINES.format(model=place.model, old=outputs, new=round_up(outputs, multiple))
        cost = f"If you pick tokens without `generate`, use `logits[..., :{outputs}]`."
    elif place.role == "lora" and set(odd.values()) == {rank := min(place.features)}:
        line = _LORA_LINES.format(old=rank, new=round_up(rank, multiple))
        cost = "Adapters that were saved with the old rank will not load."
    else:
        sizes = round_up(inputs, multiple), round_up(outputs, multiple)
        line = f"layer = nn.Linear{sizes}  # where you build nn.Linear{place.features}; keep its other arguments"
        cost = (
            "Pad its inputs with zeros, and slice off its extra outputs before any softmax. Existing checkpoints will "
            "not match its shape."
        )
    return Change(rounded_up(odd, multiple), cost, line, scope="model")


@failure_mode(
    "operand-layout",
    MatmulObservation,
    harm="slow",
    lesson="07",
    title="8-bit matmuls need a column-major B",
    cause="The 8-bit Tensor Core kernels need both operands contiguous along K: A row-major and B column-major, as "
    "in `a @ weight.T`. Otherwise fp8 is refused, and int8 is refused or gets a much slower kernel.",
    holds_on="Documented for Ada, Hopper and RTX 50. Measured on an H100.",
    measured_on=HOPPER,
    reproducer=Matmul(dtype="fp8"),
    may_refuse=True,
)
def operand_layout(seen: MatmulObservation) -> Diagnosis:
    return _misplaced_k(seen) if seen.dtype == "int8" and (seen.may_be_refused or seen.may_have_run) else None


@operand_layout.also(MatmulObservation, harm="refused", may_refuse=False)
def fp8_layout(seen: MatmulObservation) -> Diagnosis:
    return _misplaced_k(seen) if seen.dtype == "fp8" and seen.may_be_refused and not _takes_any_layout(seen) else None


@operand_layout.documented(
    MatmulObservation,
    harm="refused",
    cause="cuBLAS takes fp8 operands in any layout on this GPU. It is `torch._scaled_mm` that refuses all but a "
    "row-major A and a column-major B. PyTorch's recent source drops that check here, so a newer release may run it.",
    holds_on="From cuBLAS's documentation and PyTorch's source. The refusal was reported on a B200.",
)
def fp8_layout_on_a_b200(seen: MatmulObservation) -> Diagnosis:
    return _misplaced_k(seen) if seen.dtype == "fp8" and seen.may_be_refused and _takes_any_layout(seen) else None


def _takes_any_layout(seen: MatmulObservation) -> bool:
    return seen.device.capability[0] == 10


def _misplaced_k(seen: MatmulObservation) -> Diagnosis:
    """Finds an operand that is not contiguous along K."""
    if not seen.gpu_takes_dtype:
        return None
    if seen.b_layout == "row_major":
        return f"B is row-major {seen.dtype}.", [TRANSPOSE_B]
    if seen.a_layout == "col_major":
        copied = change("A must be copied.", line="a = a.contiguous()", a_layout="row_major")
        return f"A is column-major {seen.dtype}.", [copied]
    return None


@failure_mode(
    "size-limit",
    MatmulObservation,
    harm="refused",
    lesson="06",
    title="8-bit matmuls support only some sizes",
    cause="`torch._int_mm` needs more than 16 rows, and N and K in multiples of 8. `torch._scaled_mm` needs N and K "
    "in multiples of 16. Both take single matrices, not batches.",
    holds_on="Every GPU that has these types: PyTorch checks it. Measured on an H100.",
    measured_on=HOPPER,
    reproducer=Matmul(dtype="int8", b_layout="col_major", m=8),
)
def size_limit(seen: MatmulObservation) -> Diagnosis:
    if not seen.is_8_bit or not seen.may_be_refused or not seen.gpu_takes_dtype:
        return None
    if seen.batch > 1 and seen.method != "loop":
        return f"The operands have a batch size of {seen.batch}.", [loop_over_batch(seen.dtype)]
    if seen.dtype == "int8" and seen.m <= 16:
        return f"M = {seen.m} is not above 16.", [_pad(seen, 32)]
    multiple = 8 if seen.dtype == "int8" else 16
    if odd := not_multiples(multiple, n=seen.n, k=seen.k):
        return f"{describe_sizes(odd)}: not a multiple of {multiple}.", [_pad(seen, 16)]
    return None


@size_limit.also(
    MatmulObservation,
    title="2:4 sparse matmuls support only some sizes",
    cause="PyTorch compresses a 16-bit weight only if both its sizes are multiples of 16.",
    holds_on="PyTorch's cuSPARSELt backend. Measured on an H100.",
    lesson="12",
)
def sparse_size_limit(seen: MatmulObservation) -> Diagnosis:
    if seen.method != "sparse" or not seen.may_be_refused:
        return None
    if odd := not_multiples(16, n=seen.n, k=seen.k):
        larger = Change(rounded_up(odd, 16), "The layer gets the larger size.")
        return f"{describe_sizes(odd)}: not a multiple of 16.", [larger]
    return None


@failure_mode(
    "unaligned-size",
    MatmulObservation,
    harm="slow",
    lesson="06",
    title="Rows do not start on 16-byte boundaries",
    cause="Odd sizes rarely switch Tensor Cores off. They force a kernel with narrow loads (`align1` or `align2` in "
    "its name), which cannot keep them busy. Only the leading dimensions matter, so for a row-major A, M can be "
    "anything.",
    holds_on="cuBLAS 11 and later; older versions fell back to CUDA cores. Measured on an H100.",
    measured_on=HOPPER,
    reproducer=Matmul(k=4095),
)
def unaligned_size(seen: MatmulObservation) -> Diagnosis:
    if not seen.knows(MatmulObservation.n):
        if not seen.has_narrow_loads:
            return None
        # The GPU may be an Ada, on which a multiple of 8 can be slower than an odd size.
        is_hopper = seen.known_device and seen.device.arch == HOPPER
        return _WHICH_SIZE, [pad_operands(8 if is_hopper and not seen.is_8_bit else 16)]
    odd = seen.odd_leading_dimensions
    if not odd or not _alignment_matters(seen):
        return None
    multiple = DTYPES[seen.math_dtype].per_load
    larger = rounded_up(odd, max(multiple, 16) if _has_slow_multiples_of_8(seen) else multiple)
    lines = [f"# Make the size {odd[name]} into {larger[name]}, in the layer or the batch that has it." for name in odd]
    grown = Change(larger, "The model gets the larger size, which is a one-time cost.", "\n".join(dict.fromkeys(lines)))
    in_the_model = _larger_layer(seen, odd)
    changes = [in_the_model] if in_the_model else [_pad(seen, multiple), grown]
    detail = f"{describe_sizes(odd)}: {seen.math_dtype} needs multiples of {multiple}."
    if seen.is_thin and not in_the_model and (not seen.has_run or _is_slow_on_cuda_cores(seen)):
        once = "Pad the weight once, where the layer is built. With zeros, the other outputs stay the same."
        return f"{detail} {_COPY_COSTS_MORE}", [replace(grown, cost=once)]
    return _with_wider_padding(seen, detail, changes, _pad(seen, _TILE_MULTIPLE))


def _with_wider_padding(seen: MatmulObservation, detail: str, changes: list[Change], wider: Change) -> Diagnosis:
    """Adds the wider padding away from Hopper. On Ada it comes first, since padding to 8 can land on a slow size."""
    if DTYPES[seen.math_dtype].bits != 16 or (seen.known_device and seen.device.arch == HOPPER):
        return detail, changes
    if not _has_slow_multiples_of_8(seen):
        return f"{detail} {_WIDER_PADDING}", [*changes, wider]
    return f"{detail} {_SLOW_ON_ADA}", [wider, *changes] if changes[0].scope == "call" else [*changes, wider]


def _has_slow_multiples_of_8(seen: MatmulObservation) -> bool:
    return bool(seen.known_device) and seen.device.arch == ADA and DTYPES[seen.math_dtype].bits == 16


@unaligned_size.documented(
    MatmulObservation,
    title="An N of 16n + 8 was reported to be slow on this GPU",
    cause="The rows are aligned, and Tensor Cores run. But cuBLAS picks its kernel by the shape, and for these sizes "
    "it was reported to pick a slower one. Another release may not, so time the change.",
    holds_on="One report, of bf16 on an RTX 4090. NVIDIA advises multiples of 8, and of 64 for an A100.",
)
def half_a_fragment_on_ada(seen: MatmulObservation) -> Diagnosis:
    if seen.has_run or not _has_slow_multiples_of_8(seen) or seen.is_small or seen.is_thin or seen.n % 16 != 8:
        return None
    if seen.odd_leading_dimensions or seen.method == "sparse" or seen.has_own_kernel:
        return None
    return Answer(f"N = {seen.n} is not a multiple of 16.", [_pad(seen, _TILE_MULTIPLE)], is_suspected=True)


@failure_mode(
    "unaligned-address",
    MatmulObservation,
    harm="slow",
    lesson="06",
    title="An operand does not start on a 16-byte boundary",
    cause="A slice of a larger buffer can start anywhere, and its shape and strides do not show that, so check "
    "`tensor.data_ptr() % 16`. The library then uses a kernel with narrow loads, or refuses 8-bit types.",
    holds_on="cuBLAS 11 and later. Measured on an H100.",
    measured_on=HOPPER,
    reproducer=Matmul(offset=1),
    may_refuse=True,
)
def unaligned_address(seen: MatmulObservation) -> Diagnosis:
    if not (_alignment_matters(seen) or (seen.is_8_bit and seen.may_be_refused)):
        return None
    dtype = DTYPES[seen.dtype]
    for operand, offset in (("A", seen.offset), ("B", seen.b_offset)):
        if past := dtype.bytes_for(offset) % LOAD_BYTES:
            moved = change(f"Copying {operand} with `.clone()` is a one-time cost.", line=_CLONE_LINE, offset=0)
            return f"{operand} starts {past} bytes past a boundary.", [moved]
    if seen.odd_leading_dimensions:
        return None
    packed = change("Copying the slice is a one-time cost.", line=_CLONE_LINE, offset=0)
    for ld in seen.slice_leading_dimensions:
        if ld % dtype.per_load:
            return f"An operand is a slice with a leading dimension of {ld:,} elements.", [packed]
    if not seen.knows(MatmulObservation.offset) and seen.has_narrow_loads:
        return "The sizes are aligned but the kernel has narrow loads, so an address must be misaligned.", [packed]
    return None


@failure_mode(
    "too-small",
    MatmulObservation,
    harm="slow",
    lesson="06",
    title="The work is too small for Tensor Cores to matter",
    cause="A kernel launch costs the CPU several microseconds, and this work takes the GPU about as long, so a "
    "library may well pick CUDA cores. Casts add launches, so autocast can make the call slower. To gain speed, make "
    "fewer and larger calls.",
    holds_on="Every GPU. Measured on an H100.",
    measured_on=HOPPER,
    reproducer=Matmul(m=96, n=96, k=96, batch=256, method="loop"),
    is_limit=True,
)
def too_small(seen: MatmulObservation) -> Diagnosis:
    if not seen.may_have_run:
        return None
    if not seen.is_small:
        is_brief = seen.is_thin and seen.is_far_from_the_bandwidth and seen.us_per_launch < _LAUNCH_US
        if is_brief and not seen.has_narrow_loads:
            return f"Each launch takes only {seen.us_per_launch:.1f} µs, too little to reach the GPU's bandwidth.", []
        return None
    detail = f"Each launch multiplies only {seen.m} × {seen.k} by {seen.k} × {seen.n}."
    if seen.method == "loop" and seen.batch > 1 and not seen.is_8_bit:
        return detail, [change(line="c = torch.bmm(torch.stack(xs), torch.stack(ws))", method="plain")]
    return detail, []


def library_skips_small_work(seen: Observation) -> Diagnosis:
    """The rule for any kind whose kernel a library chooses."""
    if seen.verdict == "cuda-cores" and seen.operations < SMALL_OPERATIONS:
        return f"The whole call has only {seen.operations:,} operations.", []
    return None


@failure_mode(
    "memory-bound",
    MatmulObservation,
    harm="slow",
    lesson="06",
    title="The matmul is memory-bound",
    cause="A skinny matmul uses each loaded element only a few times, so Tensor Cores wait for memory even when they "
    "are used. To gain speed, put more rows in each call, or use a smaller data type that the kernel reads as it is. "
    "Scaling the input to fp8, or widening the weights, in each call can take longer than the matmul.",
    holds_on="Every GPU.",
    reproducer=Matmul(m=1, dtype="fp32"),
    is_limit=True,
)
def memory_bound(seen: MatmulObservation) -> Diagnosis:
    if not (seen.may_have_run and seen.is_thin):
        return None
    if seen.known_device and not gpus.has_tensor_cores(seen.device):
        return None  # more rows or a smaller type can be far slower there
    if seen.is_far_from_the_bandwidth and (seen.us_per_launch < _LAUNCH_US or not seen.is_mostly_conversion):
        return None
    if seen.has_narrow_loads:
        return None
    if converts_in_each_call.apply(seen):  # the matmul is then the lesser part
        return None
    intensity = seen.operations_per_launch / seen.bytes_per_launch
    detail = f"The arithmetic intensity, in operations per byte, is about {intensity:.2g}"
    if seen.is_mostly_conversion:
        detail += ". The time includes converting the operands in each call"
    elif seen.bandwidth_share is not None:
        detail += f", and it moves bytes at {seen.bandwidth_share:.0%} of the GPU's bandwidth"
    elif seen.has_run:
        detail += ". This GPU's bandwidth is not known here, so the finding rests on the shape alone"
    return f"{detail}.", _fewer_bytes(seen)


def _fewer_bytes(seen: MatmulObservation) -> list[Change]:
    """The change to fp16 inputs, where they, and not the output, are most of the traffic."""
    if (seen.method, seen.batch, seen.dtype) != ("plain", 1, "fp32") or seen.data not in ("random", "converted"):
        return []
    if seen.k < min(seen.m, seen.n) or seen.autocast != "off" or not seen.known_device:
        return []
    cost = "Converting the inputs is a one-time cost, and the error includes the conversion."
    line = _HALF_COPY_LINES.format(model=seen.place.model)
    return [Change({"dtype": "fp16", "data": "converted"}, cost, line, is_trade=True, training_line="")]
