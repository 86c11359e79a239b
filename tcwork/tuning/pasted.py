"""The longer pieces of the code that a tuning prints for pasting, and that its trials run."""

PADDED = """\
def with_padding(_forward):
    def linear(layer, input):
        F = torch.nn.functional
        more_in, more_out = -layer.in_features % 8, -layer.out_features % 8
        x = F.pad(input, (0, more_in)) if more_in else input
        weight = F.pad(layer.weight, (0, more_in, 0, more_out))
        bias = None if layer.bias is None else F.pad(layer.bias, (0, more_out))
        return F.linear(x, weight, bias)[..., : layer.out_features]

    return linear
"""
# The lines are pasted among the user's variables, where `layer` is often taken.
TIMM_LINES = """\
for each_layer in {model}.modules():
    if hasattr(each_layer, "fused_attn"):
        each_layer.fused_attn = True"""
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
AUTOCAST = """\
def autocast_to_{name}(forward):
    def to_fp32(output):
        if hasattr(output, "__dataclass_fields__") and hasattr(output, "__dict__"):
            vars(output).update(torch.utils._pytree.tree_map(to_fp32, vars(output)))
        return output.float() if torch.is_tensor(output) and output.dtype == torch.{dtype} else output

    @functools.wraps(forward)
    def under_autocast(*args, **kwargs):
        with torch.autocast("{device}", torch.{dtype}):
            outputs = forward(*args, **kwargs)
        return torch.utils._pytree.tree_map(to_fp32, outputs)

    return under_autocast
"""
STATIC_CACHE = """\
{model}.generation_config.cache_implementation = "static"
{model}.generation_config.disable_compile = True
"""
FUNCTOOLS = "import functools"
SDPA_IMPORT = "from torch.nn.attention import SDPBackend, sdpa_kernel"
# The other backends stay allowed, for the inputs that cuDNN does not take.
CUDNN_FIRST = (
    "sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, "
    "SDPBackend.MATH], set_priority=True)"
)
