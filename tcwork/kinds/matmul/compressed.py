"""The PyTorch programs of a layer with compressed weights: scaled to 8 bits, or pruned to 2:4."""

from __future__ import annotations

from tcwork.cuda.program import Program, dtype_code, indent, torch_program
from tcwork.kinds.matmul.experiment import Matmul

_IMPORTS = ["import torch", "import torch.nn.functional as F"]
_CHECK = ["reference = a.double() @ b.double()"]
_QUANTIZE = '''

def quantize(x, dtype):
    """Scales the largest value of {each} to the largest of `dtype`."""
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    scale = x.abs().amax({dim}, keepdim=True).float().clamp(min=1e-12) / limits.max
    scaled = x / scale
    return (scaled if dtype.is_floating_point else scaled.round()).to(dtype), scale

'''
# Each shape gets its own kernels, and no pool of compiler processes is started for so few.
_COMPILE = [
    "",
    "",
    "layer(a, b8, b_scale)  # any error is easier to read before compiling",
    'layer = torch.compile(layer, fullgraph=True, dynamic=False, options={"compile_threads": 1})',
]


def scaled_program(matmul: Matmul, operands: list[str]) -> Program:
    """`operands` makes A and B in bf16."""
    each, dim = ("each row", "1") if matmul.scale_per == "row" else ("the tensor", "(0, 1)")
    inputs = [*operands, _QUANTIZE.format(each=each, dim=dim), *_quantized_weights(matmul)]
    m, n, k = matmul.padded_sizes
    x = _padded("a", (matmul.m, matmul.k), (m, k))
    dtype = "torch.float8_e5m2" if matmul.active_fields().get("fp8_format") == "e5m2" else dtype_code(matmul.dtype)
    if matmul.quantize == "weight-only":
        arguments, body = "a", [f"return {x} @ (b8.to(torch.bfloat16) * b_scale)"]
    elif matmul.quantize == "once":
        inputs.append(f"a8, a_scale = quantize({x}, {dtype})")
        arguments, body = "a8, a_scale", [_scaled_matmul(matmul)]
    else:
        arguments, body = "a", [f"a8, a_scale = quantize({x}, {dtype})", _scaled_matmul(matmul)]
    inputs += ["", "", f"def layer({arguments}, b8, b_scale):", *indent(body)]
    if matmul.quantize == "fused":
        inputs += _COMPILE
    crop = f"[:{matmul.m}, :{matmul.n}]" if (m, n) != (matmul.m, matmul.n) else ""
    return torch_program(_IMPORTS, inputs, [f"return layer({arguments}, b8, b_scale){crop}"], _CHECK)


def _quantized_weights(matmul: Matmul) -> list[str]:
    _, n, k = matmul.padded_sizes
    # F.pad gives a row-major matrix, and the layout must stay as it was chosen.
    if matmul.b_layout == "col_major":
        weights = _padded("b.T", (matmul.n, matmul.k), (n, k))
    else:
        weights = _padded("b", (matmul.k, matmul.n), (k, n)) + ".T"
    scale = "b_scale.T.bfloat16()" if matmul.quantize == "weight-only" else "b_scale.T"
    return [
        f"b8, b_scale = quantize({weights}, {dtype_code(matmul.dtype)})  # once, with a row for each output",
        f"b8, b_scale = b8.T, {scale}",
    ]


def _padded(matrix: str, given: tuple[int, int], padded: tuple[int, int]) -> str:
    more_rows, more_columns = padded[0] - given[0], padded[1] - given[1]
    return f"F.pad({matrix}, (0, {more_columns}, 0, {more_rows}))" if given != padded else matrix


def _scaled_matmul(matmul: Matmul) -> str:
    if matmul.dtype == "int8":
        return "return (torch._int_mm(a8, b8) * a_scale * b_scale).bfloat16()"
    return "return torch._scaled_mm(a8, b8, a_scale, b_scale, out_dtype=torch.bfloat16)"


def sparse_program(matmul: Matmul, operands: list[str]) -> Program:
    """The reference uses the pruned weights, so the error leaves out what pruning does to a model."""
    inputs = [
        *operands,
        "weight = b.T.contiguous()",
        f"fours = weight.view({matmul.n}, -1, 4)",
        "fours.scatter_(-1, fours.abs().topk(2, largest=False).indices, 0)  # the smaller two of every four",
        "b, sparse_weight = weight.T, torch.sparse.to_sparse_semi_structured(weight)",
    ]
    return torch_program(_IMPORTS, inputs, ["return F.linear(a, sparse_weight)"], _CHECK)
