"""The programs of attention with a softmax: PyTorch's call, and cuDNN's SDPA node."""

from __future__ import annotations

from tcwork.cuda.program import Program, indent, random_tensor, torch_program, zeros
from tcwork.kinds.attention.experiment import Attention

_BACKENDS = {
    "flash": "FLASH_ATTENTION",
    "efficient": "EFFICIENT_ATTENTION",
    "cudnn": "CUDNN_ATTENTION",
    "math": "MATH",
}
# Without a handle, each graph makes its own, which takes GPU memory for as long as the graph is kept.
_SDPA_OPENING = """\
import torch
import cudnn  # nvidia-cudnn-frontend; after torch, so that they share one cuDNN

handle = cudnn.create_handle()"""


def attention_program(attention: Attention) -> Program | None:
    if attention.path == "torch":
        return torch_attention_program(attention)
    return sdpa_program(attention) if attention.path == "sdpa" else None


def torch_attention_program(attention: Attention) -> Program:
    inputs, call, operands, crop = _inputs(attention)
    imports = ["import torch", "import torch.nn.functional as F"]
    mask = {"none": "", "causal": ", is_causal=True", "tensor": ", attn_mask=mask"}[attention.mask]
    attend = [f"return F.scaled_dot_product_attention(*{operands}, scale=scale{mask}){crop}"]
    if attention.backend != "auto":
        imports.append("from torch.nn.attention import SDPBackend, sdpa_kernel")
        attend = [f"with sdpa_kernel(SDPBackend.{_BACKENDS[attention.backend]}):", *indent(attend)]
    return torch_program(imports, inputs, call + attend, _check(attention))


def sdpa_program(attention: Attention) -> Program:
    inputs, call, operands, crop = _inputs(attention)
    mask = {"none": "", "causal": ", use_causal_mask=True", "tensor": ", bias=inputs[3]"}[attention.mask]
    extra = ", mask" if attention.mask == "tensor" else ""
    inputs += [
        f"o = torch.empty_like({operands}[0])",
        f"buffers = [*{operands}{extra}, o]",
        "",
        "",
        "def plan_graph(**target):",
        "    fp32 = cudnn.data_type.FLOAT",
        "    graph = cudnn.pygraph(intermediate_data_type=fp32, compute_data_type=fp32, **target)",
        "    inputs = [graph.tensor(x.shape, x.stride(), x.dtype) for x in buffers[:-1]]",
        f"    output, _ = graph.sdpa(*inputs[:3], attn_scale=scale, generate_stats=False{mask})",
        "    output.set_output(True).set_dim(o.shape).set_stride(o.stride()).set_data_type(o.dtype)",
        "    graph.validate()",
        "    graph.build_operation_graph()",
        "    graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])",
        "    return graph, dict(zip([*inputs, output], buffers))",
        "",
        "",
        "graph, bindings = plan_graph(handle=handle)",
        "graph.check_support()",
        "graph.build_plans()",
        'workspace = torch.empty(graph.get_workspace_size() + 1, dtype=torch.uint8, device="cuda")',
    ]
    call += ["graph.execute(bindings, workspace)", f"return o{crop}"]
    return torch_program([_SDPA_OPENING], inputs, call, _check(attention), top_runs_once=True)


def _inputs(attention: Attention) -> tuple[list[str], list[str], str, str]:
    """Set-up lines, the lines that open call(), the name of the operand list, and the output's crop."""
    rows, width, seq = (attention.batch, attention.heads, attention.seq), attention.head_dim, attention.seq
    inputs = [
        f"qkv = [{random_tensor((*rows, width), attention.dtype)} for _ in range(3)]",
        f"scale = {width} ** -0.5",
    ]
    if attention.mask == "tensor":
        inputs.append(f'mask = qkv[0].new_full((1, 1, {seq}, {seq}), float("-inf")).triu(1)')
    if attention.padded_head_dim == width:
        return inputs, [], "qkv", ""
    inputs.append(f"padded = [{zeros((*rows, attention.padded_head_dim), attention.dtype)} for _ in range(3)]")
    call = ["for wide, narrow in zip(padded, qkv):", f"    wide[..., :{width}] = narrow"]
    return inputs, call, "padded", f"[..., :{width}]"


def _check(attention: Attention) -> list[str]:
    mask = ' + torch.full_like(scores, float("-inf")).triu(1)' if attention.is_causal else ""
    return [
        "q, k, v = (x.double() for x in qkv)",
        "scores = q @ k.mT * scale",
        f"reference = torch.softmax(scores{mask}, dim=-1) @ v",
    ]
