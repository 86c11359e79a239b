"""The fixes that are a few lines beside the model. Rules advise them, and `tc.tune` tries these same lines."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tcwork.diagnosis.failure_mode import Change
from tcwork.model.fields import Value

Facts = Mapping[str, Any]

# A hook or a subclass would be pickled with the model, and an attribute `forward` would stay bound to it in a replica.
WRAP_FORWARD = """\
def wrap_forward(module, mark, wrapper):
    # The class gets the wrapper, and uses it for marked modules. So a model can be copied, saved whole and exported.
    from functools import wraps

    plain = type(module).forward
    wrapped = wrapper(plain)

    def is_exported():
        return torch.jit.is_tracing() or torch.onnx.is_in_onnx_export()

    def forward(self, *args, **kwargs):
        return (wrapped if hasattr(self, mark) and not is_exported() else plain)(self, *args, **kwargs)

    if not hasattr(plain, mark):  # once for each class. TorchScript reads the plain source, and needs its globals
        forward = type(forward)(forward.__code__.replace(), plain.__globals__, closure=forward.__closure__)
        type(module).forward = wraps(plain)(forward)
        setattr(forward, mark, True)
    setattr(module, mark, True)
"""
EACH_LAYER = """\
for each_layer in {{model}}.modules():
    if {test}:
        wrap_forward(each_layer, "{mark}", {wrapper})"""
_AS_CONV2D = """\
def as_conv2d(forward):
    def convolve(layer, input):
        if input.dim() != 3 or layer.padding_mode != "zeros" or isinstance(layer.padding, str):
            return forward(layer, input)
        x = input.unsqueeze(2).contiguous(memory_format=torch.channels_last)
        geometry = (1, *layer.stride), (0, *layer.padding), (1, *layer.dilation), layer.groups
        return torch.conv2d(x, layer.weight.unsqueeze(2), layer.bias, *geometry).squeeze(2)

    return convolve
"""
# `model.to(memory_format=...)` would leave weights that safetensors refuses to save, and that no longer match the
# state of a fused optimizer.
_IN_LAYOUT = """\
def in_{layout}(forward):
    def convolve(layer, *args, **kwargs):
        # The weights keep their layout, so checkpoints and optimizers are not affected.
        if args and args[0].dim() == {dims}:
            args = args[0].contiguous(memory_format=torch.{layout}), *args[1:]
        return forward(layer, *args, **kwargs)

    return convolve
"""
FP16_TRAINING_LINES = """\
scaler = torch.amp.GradScaler("cuda")  # once, before the loop; the weights stay in fp32
with torch.autocast("cuda", torch.float16):
    loss = compute_loss()  # your forward pass
scaler.scale(loss).backward()  # in place of loss.backward()
scaler.unscale_(optimizer)  # clip the gradients after this line, if you do
scaler.step(optimizer)  # in place of optimizer.step()
scaler.update()"""
_SET_OPTIONS = """\
def set_options(optimizer, **options):
    # Unlike the constructor's fused=True, this lets a GradScaler resume from an older checkpoint.
    for group in optimizer.defaults, *optimizer.param_groups:
        group.update(options, foreach=None)
    for weight, state in optimizer.state.items():
        if "step" in state:
            state["step"] = state["step"].to(weight.device)
"""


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
    mark: str = ""  # that its statements give to `wrap_forward`, if they call that

    @property
    def definitions(self) -> tuple[str, ...]:
        return tuple(filter(None, [WRAP_FORWARD if self.mark else "", self.definition]))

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
    title, wrapper, definition = layout, f"in_{layout}", _IN_LAYOUT.format(layout=layout, dims=rank + 2)
    test = f"isinstance(each_layer, (torch.nn.Conv{rank}d, torch.nn.ConvTranspose{rank}d))"
    if rank == 1:  # for which PyTorch has no such layout
        title, wrapper, definition = "Channels last for Conv1d", "as_conv2d", _AS_CONV2D
        test = "type(each_layer) is torch.nn.Conv1d"
    mark = f"uses_{layout}"
    statements = EACH_LAYER.format(test=test, mark=mark, wrapper=wrapper)
    return Switch(layout.replace("_", "-"), title, statements, definition, _is_nchw(rank), "conv", mark=mark)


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
FUSED_OPTIMIZER = Switch("fused-optimizer", "A fused optimizer", "set_options({model}, fused=True)", _SET_OPTIONS)
CUDA_GRAPH = Switch(
    "cuda-graph", "A CUDA graph of the step", "{model} = graphed({model})", "from tcwork.tuning.graphs import graphed"
)
_OTHERS = MATMUL_TF32, CUDNN_TF32, AUTOCAST_FP16, FUSED_ATTENTION, GROUPED_EXPERTS, FUSED_OPTIMIZER, CUDA_GRAPH
SWITCHES = {switch.id: switch for switch in (*CHANNELS_LAST.values(), *_OTHERS)}
