"""The longer pieces of the code that audits and tunings print for pasting, and that trials run."""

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
WRAP_OWN_FORWARD = """\
def wrap_own_forward(model, mark, wrapper):
    # For a model whose `forward` was replaced, as Accelerate does. A deep copy gets both methods, bound to itself.
    @functools.wraps(getattr(model.forward, "__func__", type(model).forward))
    def forward(self, *args, **kwargs):
        return getattr(self, mark)(*args, **kwargs)

    if not hasattr(model, mark):
        setattr(model, mark, model.forward)
        model.forward = wrapper(forward).__get__(model)
"""
MAP_TENSORS = """\
def map_tensors(convert, outputs):
    def visit(output):
        is_a_dataclass = hasattr(output, "__dataclass_fields__") and hasattr(output, "__dict__")
        if is_a_dataclass or isinstance(output, torch.distributions.Distribution):
            vars(output).update(map_tensors(convert, vars(output)))
        return convert(output) if torch.is_tensor(output) else output

    return torch.utils._pytree.tree_map(visit, outputs)
"""
CONTIGUOUS_OUTPUTS = """\
def with_contiguous_outputs(forward):
    def contiguous(x):  # for `.view` and safetensors. On what a part of the model returns, use `.reshape`
        return x.contiguous() if x.layout == torch.strided and x.dim() > 2 else x

    return lambda *args, **kwargs: map_tensors(contiguous, forward(*args, **kwargs))
"""
EACH_LAYER = """\
for each_layer in {{model}}.modules():
    if {test}:
        wrap_forward(each_layer, "{mark}", {wrapper})"""
AS_CONV2D = """\
def as_conv2d(forward):
    def convolve(layer, input):
        is_plain = input.dim() == 3 and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
        if not is_plain or torch._C._are_functorch_transforms_active():  # vmap has no such layout
            return forward(layer, input)
        x = input.unsqueeze(2).contiguous(memory_format=torch.channels_last)
        geometry = (1, *layer.stride), (0, *layer.padding), (1, *layer.dilation), layer.groups
        return torch.conv2d(x, layer.weight.unsqueeze(2), layer.bias, *geometry).squeeze(2)

    return convolve
"""
# `model.to(memory_format=...)` would leave weights that safetensors refuses to save, and that no longer match the
# state of a fused optimizer.
IN_LAYOUT = """\
def in_{layout}(forward):
    def convolve(layer, *args, **kwargs):
        # The weights keep their layout, so checkpoints and optimizers are not affected.
        if args and args[0].dim() == {dims} and not torch._C._are_functorch_transforms_active():  # such as vmap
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
SET_OPTIONS = """\
def set_options(optimizer, **options):
    # Unlike the constructor's fused=True, this lets a GradScaler resume from an older checkpoint.
    for group in optimizer.defaults, *optimizer.param_groups:
        group.update(options, foreach=None)
        if "dampening" in group and group["momentum"]:  # fused SGD raises if some weights start later than others
            for weight in group.get("params", ()):
                optimizer.state[weight].setdefault("momentum_buffer", torch.zeros_like(weight))
    for weight, state in optimizer.state.items():
        if "step" in state:
            state["step"] = state["step"].to(weight.device)
"""
PADDED = """\
def with_padding(_forward):
    def linear(layer, input):
        F, weight = torch.nn.functional, layer.weight
        more_out, more_in = -weight.shape[0] % 8, -weight.shape[1] % 8
        x = F.pad(input, (0, more_in)) if more_in else input
        bias = None if layer.bias is None else F.pad(layer.bias, (0, more_out))
        return F.linear(x, F.pad(weight, (0, more_in, 0, more_out)), bias)[..., : len(weight)].contiguous()

    return linear
"""
# The lines are pasted among the user's variables, where `layer` is often taken.
TIMM_LINES = """\
for each_layer in {model}.modules():
    if hasattr(each_layer, "fused_attn"):
        each_layer.fused_attn = True"""
AUTOCAST = """\
def autocast_to_{name}(forward):
    # The outputs come back in fp32. A hook inside the model gets {name}, and needs `.float()` before `.numpy()`.
    @functools.wraps(forward)
    def under_autocast(*args, **kwargs):
        with torch.autocast("{device}", torch.{dtype}):
            outputs = forward(*args, **kwargs)
        return map_tensors(lambda x: x.float() if x.dtype == torch.{dtype} else x, outputs)

    return under_autocast
"""
FUNCTOOLS = "import functools"
SDPA_IMPORT = "from torch.nn.attention import SDPBackend, sdpa_kernel"
# The other backends stay allowed, for the inputs that cuDNN does not take.
CUDNN_FIRST = (
    "sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, "
    "SDPBackend.MATH], set_priority=True)"
)
