"""The fixes that are a few lines beside the model. Rules advise them, and `tc.tune` tries these same lines."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tcwork.diagnosis import pasted
from tcwork.diagnosis.failure_mode import Change
from tcwork.model.fields import Value

Facts = Mapping[str, Any]


@dataclass(frozen=True)
class Switch:
    id: str
    title: str
    statements: str  # {model} stands for the user's model, or for the step
    definition: str = ""  # a class or function that the statements need
    # The tuner tries it if an operator call of its `kind` passes this test. Without one, it has its own way to tell.
    # The facts are those of the kind's observation, as `Row.facts` shows them. One that is not known is absent.
    suits: Callable[[Facts], bool] | None = None
    kind: str = ""  # "matmul", "conv" or "attention"; empty for any
    rounds_to: str = ""  # a narrower type: the switch then costs precision, and is tried only on GPUs with that type
    trial: str = ""  # the id of the trial, for switches that are tried together
    marks: tuple[str, ...] = ()  # that its statements give to `wrap_forward`

    @property
    def definitions(self) -> tuple[str, ...]:
        shared = (pasted.WRAP_FORWARD, pasted.MAP_TENSORS, pasted.CONTIGUOUS_OUTPUTS) if self.marks else ()
        return tuple(filter(None, [*shared, self.definition]))

    def applies_to(self, kind: str, facts: Facts) -> bool:
        return self.suits is not None and self.kind in ("", kind) and self.suits(facts)

    def change(self, cost: str = "", model: str = "", **fields: Value) -> Change:
        """The switch as a rule's advice. `fields` make the same change in an experiment."""
        line = "\n".join([*self.definitions, self.statements.format(model=model)])
        return Change(fields, cost, line, scope="global", switch=self.id)


def _is_nchw(rank: int) -> Callable[[Facts], bool]:
    return lambda facts: (facts.get("layout"), facts.get("rank")) == ("NCHW", rank)


def _lacks_tf32(*, in_cudnn: bool) -> Callable[[Facts], bool]:
    return lambda facts: (facts.get("math_dtype"), facts.get("tf32"), "cudnn" in facts) == ("tf32", False, in_cudnn)


def _channels_last(rank: int, layout: str) -> Switch:
    title, wrapper, definition = layout, f"in_{layout}", pasted.IN_LAYOUT.format(layout=layout, dims=rank + 2)
    test = f"isinstance(each_layer, (torch.nn.Conv{rank}d, torch.nn.ConvTranspose{rank}d))"
    if rank == 1:  # for which PyTorch has no such layout
        title, wrapper, definition = "Channels last for Conv1d", "as_conv2d", pasted.AS_CONV2D
        test = "type(each_layer) is torch.nn.Conv1d"
    marks = f"uses_{layout}", "uses_contiguous_outputs"
    statements = pasted.EACH_LAYER.format(test=test, mark=marks[0], wrapper=wrapper)
    statements += f'\nwrap_forward({{model}}, "{marks[1]}", with_contiguous_outputs)'
    return Switch(layout.replace("_", "-"), title, statements, definition, _is_nchw(rank), "conv", marks=marks)


CHANNELS_LAST = {
    2: _channels_last(2, "channels_last"),
    3: _channels_last(3, "channels_last_3d"),
    1: _channels_last(1, "channels_last_1d"),
}
# Not the newer fp32_precision: once that is set, Lightning, torch.compile and torch.export raise.
MATMUL_TF32 = Switch(
    "matmul-tf32",
    "TF32",
    'torch.set_float32_matmul_precision("high")',
    suits=_lacks_tf32(in_cudnn=False),
    rounds_to="tf32",
    trial="tf32",
)
CUDNN_TF32 = Switch(
    "cudnn-tf32",
    "TF32",
    "torch.backends.cudnn.allow_tf32 = True",
    suits=_lacks_tf32(in_cudnn=True),
    rounds_to="tf32",
    trial="tf32",
)
AUTOCAST_FP16 = Switch(
    "autocast-fp16",
    "Autocast to fp16",
    'with torch.autocast("cuda", torch.float16): ...  # to train, add a torch.amp.GradScaler',
)
FUSED_ATTENTION = Switch("fused-attention", "Fused attention", '{model}.set_attn_implementation("sdpa")')
GROUPED_EXPERTS = Switch(
    "grouped-experts", "One grouped GEMM for all experts", '{model}.set_experts_implementation("grouped_mm")'
)
FUSED_OPTIMIZER = Switch("fused-optimizer", "A fused optimizer", "set_options({model}, fused=True)", pasted.SET_OPTIONS)
CUDA_GRAPH = Switch(
    "cuda-graph", "A CUDA graph of the step", "{model} = graphed({model})", "from tcwork.tuning.graphs import graphed"
)
STATIC_CACHE = Switch(
    "static-cache",
    "A static KV cache, and a CUDA graph for each token",
    "graph_each_token({model})",
    "from tcwork.tuning.decoding import graph_each_token",
)
_OTHERS = MATMUL_TF32, CUDNN_TF32, AUTOCAST_FP16, FUSED_ATTENTION, GROUPED_EXPERTS, FUSED_OPTIMIZER
SWITCHES = {switch.id: switch for switch in (*CHANNELS_LAST.values(), *_OTHERS, CUDA_GRAPH, STATIC_CACHE)}
