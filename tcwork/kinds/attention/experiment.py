"""Attention as cuDNN graph matmuls, as cuDNN's SDPA node, or through PyTorch: its fields, presets and programs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from tcwork.cuda.program import Program, indent, random_tensor, torch_program, zeros
from tcwork.kinds.kind import Preset
from tcwork.kinds.plan import grid, single_changes
from tcwork.model.dtypes import DTYPES, dtype_options
from tcwork.model.errors import BadInput
from tcwork.model.experiment import Experiment, experiment_class, round_up
from tcwork.model.fields import HEURISTIC_MODES, Condition, Value, architecture_choice, choice, dtype_choice, flag, size
from tcwork.model.memory import checked_memory, in_a_block

_MOST_HEADS = 128  # in well-known models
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


def _on(*paths: str) -> Condition:
    return lambda attention: attention.path in paths


@experiment_class
class Attention(Experiment):
    """Paths chained and split compute (Q Kᵀ) V. Paths sdpa and torch scale the scores and add a softmax."""

    kind: ClassVar[str] = "attention"
    shape_fields: ClassVar[tuple[str, ...]] = ("batch", "heads", "seq", "head_dim")
    _input_shape: ClassVar[tuple[str, ...]] = shape_fields
    capped_sizes: ClassVar[tuple[str, ...]] = ("head_dim",)

    path: str = choice(
        "sdpa",
        "Path",
        "chained: two matmuls in one graph. split: a graph for each, with stored scores. "
        "sdpa: cuDNN's attention node. torch: scaled_dot_product_attention",
        {"chained": "chain graph matmuls", "split": "two_graphs", "sdpa": "cudnn_sdpa", "torch": "pytorch"},
    )
    dtype: str = dtype_choice("fp16", "The type of Q, K, V and the output", "fp32", "fp16", "bf16")
    scores_dtype: str = choice(
        "same", "Scores type", "The type of Q Kᵀ", {"same": "auto", **dtype_options("fp32")}, when=_on("chained")
    )
    k_layout: str = choice(
        "swapped",
        "Kᵀ strides",
        "swapped: K's own memory, with dimensions and strides exchanged. packed: a row-major copy of Kᵀ",
        {"swapped": "transposed col col_major column_major", "packed": "row row_major"},
        when=_on("chained", "split"),
    )
    heuristic: str = choice(
        "A", "Heuristic", "The mode that proposes engines", HEURISTIC_MODES, when=_on("chained", "split")
    )
    mask: str = choice(
        "none",
        "Mask",
        "A causal mask, requested with a flag (causal) or passed as a tensor",
        {"none": "off false no", "causal": "is_causal", "tensor": "attn_mask"},
        when=_on("sdpa", "torch"),
    )
    backend: str = choice(
        "auto",
        "Backend",
        "Force one of PyTorch's attention backends",
        {
            "auto": "default",
            "flash": "flash_attention",
            "efficient": "efficient_attention mem_efficient",
            "cudnn": "cudnn_attention",
            "math": "",
        },
        when=_on("torch"),
    )
    target_arch: str = architecture_choice(
        "Ask about",
        "First ask cuDNN what it would answer on a GPU of this architecture",
        *("sm_80", "sm_86", "sm_89", "sm_120"),
        when=_on("chained", "split", "sdpa"),
    )
    virtual: bool = flag(True, "Virtual scores", "The scores are never written to global memory", when=_on("chained"))
    reorder: bool = flag(False, "F16x16 scores", "Mark the scores as F16x16-reordered", when=_on("chained"))
    batch: int = size(4, "Batch", "Independent sequences", steps=(1, 4))
    heads: int = size(8, "Heads", "Attention heads", steps=(1, 8))
    heads_per_key: int = size(
        1,
        "Heads per key",
        "Query heads that share one head of K and V. Above 1, the call has enable_gqa=True",
        steps=(1,),
        when=_on("torch"),
    )
    seq: int = size(1024, "Sequence", "Tokens in a sequence", steps=(10, 64, 512, 513, 1024))
    head_dim: int = size(64, "Head dim", "Elements of each query, key and value", steps=(32, 60, 64, 128))
    alignment: int = size(
        16,
        "Alignment",
        "The alignment that the graph declares for each pointer, in bytes",
        steps=(2, 4, 16),
        most=256,
        when=_on("chained", "split"),
    )
    pad_to: int = size(
        1,
        "Pad to",
        "Zero-pad the head dimension to a multiple of this; the time includes the copies",
        steps=(1, 8),
        most=1024,
        when=_on("sdpa", "torch"),
    )

    @classmethod
    def _shape_order(cls, sizes: Sequence[int], named: Mapping[str, object], text: str) -> tuple[str, ...]:
        has_tokens_first = sizes[1] > _MOST_HEADS >= sizes[2]  # as FlashAttention and JAX store Q
        return ("batch", "seq", "heads", "head_dim") if has_tokens_first else cls._input_shape

    def _validate(self) -> None:
        if self.path == "torch" and self.heads % self.heads_per_key:
            raise BadInput(f"heads_per_key must divide heads; got {self.heads_per_key} and {self.heads}.")

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"head_dim": self.padded_head_dim}

    @property
    def has_softmax(self) -> bool:
        """Whether the path scales the scores and applies a softmax."""
        return self.path in ("sdpa", "torch")

    @property
    def is_causal(self) -> bool:
        """Whether a causal mask is applied, by a flag or as a tensor."""
        return self.has_softmax and self.mask != "none"

    @property
    def key_heads(self) -> int:
        return self.heads // self.heads_per_key if self.path == "torch" else self.heads

    @property
    def padded_head_dim(self) -> int:
        """The head dimension that the library sees, after `pad_to`."""
        return round_up(self.head_dim, self.pad_to if self.has_softmax else 1)

    @property
    def operations(self) -> int:
        scores = self.seq * (self.seq + 1) // 2 if self.is_causal else self.seq**2
        return 4 * self.batch * self.heads * scores * self.head_dim

    @property
    def least_bytes(self) -> int:
        return DTYPES[self.dtype].bytes_for(2 * self.batch * (self.heads + self.key_heads) * self.seq * self.head_dim)

    @property
    def math_dtype(self) -> str:
        return DTYPES[self.dtype].math_dtype

    @property
    def memory_bytes(self) -> int:
        rows = self.batch * self.heads * self.seq
        stored = 8 * DTYPES[self.dtype].bytes_for(rows * self.padded_head_dim)
        if self.path == "split" or (self.path == "chained" and not self.virtual):
            stored += 4 * rows * self.seq
        elif self.path == "torch" and (self.backend == "math" or self.heads_per_key > 1):  # which may fall back
            stored += 14 * rows * self.seq  # the scores and their softmax in fp32, and that in the input's type
        if self.has_softmax and self.mask == "tensor":
            stored += 8 * self.seq**2
        widest = max(self.seq, self.head_dim)
        return checked_memory(stored, in_a_block(rows * widest, self.seq * widest))


CHAINED = Attention(path="chained", batch=1, heads=1, seq=10, reorder=True, alignment=2, heuristic="FALLBACK")

PRESETS = (
    Preset("Chained matmuls, asked of an RTX 3090", CHAINED.replace(target_arch="sm_86"), "refused"),
    Preset("The same graph on this GPU", CHAINED, "tensor-cores"),
    Preset("Flash attention with a mask tensor", Attention(path="torch", backend="flash", mask="tensor"), "refused"),
    Preset("Healthy: cuDNN's SDPA node", Attention(), "tensor-cores"),
)

_BERT = Attention(path="torch", heads=12)
_GPT2 = _BERT.replace(mask="causal")
_LLAMA = _GPT2.replace(dtype="bf16", heads=32, head_dim=128)  # the model has 8 heads of K and V
REAL_LAYERS = {
    f"{name}, {batch} × {seq} tokens": model.replace(batch=batch, seq=seq)
    for name, model, shapes in (
        ("BERT-base", _BERT, [(1, 512), (8, 512)]),
        ("GPT-2", _GPT2, [(1, 512), (1, 1024), (4, 1024)]),
        ("Llama-3-8B with K and V repeated", _LLAMA, [(1, 512), (1, 4096)]),
    )
    for batch, seq in shapes
}


def around_layers() -> Iterator[Attention]:
    """The real layers at other sizes, grouped queries, and the way to bf16 from fp32 heads that would need padding."""
    plain, dtypes = Attention(path="torch"), ("fp32", "fp16", "bf16")
    for layer in REAL_LAYERS.values():
        yield from grid(layer, {"batch": (1, 2, 4, 8, 16)})
        yield from grid(layer, {"seq": (*Attention.specs()["seq"].steps, 128, 256, 2048, 4096)})
    yield from grid(_LLAMA.replace(batch=1, heads_per_key=4), {"seq": (512, 4096), "dtype": dtypes})
    yield from grid(plain, {"heads_per_key": (2, 4, 8), "dtype": dtypes, "backend": ("auto", *_BACKENDS)})
    masks = Attention.specs()["mask"].options
    yield from grid(plain.replace(head_dim=60), {"dtype": ("fp32", "bf16"), "pad_to": (1, 8), "mask": masks})


def forum_cases() -> Iterator[Attention]:
    """What the question and its replies try that is more than one change away from a preset."""
    yield from grid(CHAINED.replace(alignment=16), {"scores_dtype": ("same", "fp32"), "head_dim": (32, 60, 64, 128)})
    replies: dict[str, Sequence[Value]] = {
        "virtual": (True, False),
        "reorder": (True, False),
        "k_layout": ("swapped", "packed"),
        "heuristic": ("FALLBACK", "INSTANT"),
        "alignment": (2, 4, 16),
    }
    yield from grid(CHAINED, replies | {"target_arch": ("native", "sm_86", "sm_89")})
    yield from single_changes(Attention(path="chained", batch=1, heads=1, seq=10))
    yield from grid(CHAINED.replace(path="sdpa"), {"seq": (10, 1024), "head_dim": (60, 64)})
    yield from grid(Attention(path="torch", head_dim=60), {"backend": ("auto", "flash", "efficient", "cudnn")})


def attention_program(attention: Attention) -> Program | None:
    if attention.path == "torch":
        return torch_attention_program(attention)
    return sdpa_program(attention) if attention.path == "sdpa" else None


def torch_attention_program(attention: Attention) -> Program:
    inputs, call, operands, crop = _inputs(attention)
    imports = ["import torch", "import torch.nn.functional as F"]
    mask = {"none": "", "causal": ", is_causal=True", "tensor": ", attn_mask=mask"}[attention.mask]
    grouped = ", enable_gqa=True" if attention.key_heads != attention.heads else ""
    attend = [f"return F.scaled_dot_product_attention(*{operands}, scale=scale{mask}{grouped}){crop}"]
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
    inputs = [f"qkv = [{random_tensor((*rows, width), attention.dtype)} for _ in range(3)]", f"scale = {width} ** -0.5"]
    fewer_heads = f"[1:] = [x[:, :{attention.key_heads}].contiguous() for x in {{}}[1:]]"
    is_grouped = attention.key_heads != attention.heads
    inputs += ["qkv" + fewer_heads.format("qkv")] if is_grouped else []
    if attention.mask == "tensor":
        inputs.append(f'mask = qkv[0].new_full((1, 1, {seq}, {seq}), float("-inf")).triu(1)')
    if attention.padded_head_dim == width:
        return inputs, [], "qkv", ""
    inputs.append(f"padded = [{zeros((*rows, attention.padded_head_dim), attention.dtype)} for _ in range(3)]")
    inputs += ["padded" + fewer_heads.format("padded")] if is_grouped else []
    call = ["for wide, narrow in zip(padded, qkv):", f"    wide[..., :{width}] = narrow"]
    return inputs, call, "padded", f"[..., :{width}]"


def _check(attention: Attention) -> list[str]:
    mask = ' + torch.full_like(scores, float("-inf")).triu(1)' if attention.is_causal else ""
    repeat = f"k, v = (x.repeat_interleave({attention.heads_per_key}, dim=1) for x in (k, v))"
    return [
        "q, k, v = (x.double() for x in qkv)",
        *([repeat] if attention.key_heads != attention.heads else []),
        "scores = q @ k.mT * scale",
        f"reference = torch.softmax(scores{mask}, dim=-1) @ v",
    ]
