"""Model steps with random weights, for the benchmarks of `tc.tune` and `tc.audit`.

Each of `CASES` is built as a user would write it, or with `is_fixed` in a reference form: the best known without
torch.compile. They need transformers, peft and torchvision.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from tcwork.commands.bench import loops
from tcwork.course import example_steps

Step = Callable[[], object]


class Case(NamedTuple):
    build: Callable[[bool], Step]
    edit: str = ""  # a suggestion with this in its line asks for the reference's change to the model
    is_trap: bool = False  # the usual advice does harm, and the reference changes nothing


def _trainer(model: nn.Module, loss_of: Callable[[nn.Module], torch.Tensor], *, uses_amp: bool = True) -> Step:
    optimizer = torch.optim.AdamW([weight for weight in model.train().parameters() if weight.requires_grad], 1e-5)

    def step() -> torch.Tensor:
        with torch.autocast("cuda", torch.bfloat16, uses_amp):
            loss = loss_of(model)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def _server(model: nn.Module, answer_of: Callable[[nn.Module], object], *, uses_amp: bool = False) -> Step:
    model.eval()

    def step() -> object:
        with torch.no_grad(), torch.autocast("cuda", torch.bfloat16) if uses_amp else nullcontext():
            return answer_of(model)

    return step


def _llama(layers: int, attention: str) -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 4}
    config = LlamaConfig(num_hidden_layers=layers, use_cache=False, **sizes)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention, dtype=torch.bfloat16)


def _gpt2(is_fixed: bool) -> Step:
    from transformers import GPT2Config, GPT2LMHeadModel

    gpt2, text = GPT2LMHeadModel(GPT2Config(n_layer=6, use_cache=False)), torch.randint(50257, (8, 512))
    if is_fixed:
        gpt2.resize_token_embeddings(50304)
    return _trainer(gpt2, lambda model: model(text, labels=text).loss)


def _bert(is_fixed: bool) -> Step:
    from transformers import BertConfig, BertModel

    text, lengths = torch.randint(1, 30000, (32, 317)), torch.randint(3, 317, (32, 1))
    mask = (torch.arange(317) < lengths).long()
    return _server(BertModel(BertConfig()), lambda model: model(text, mask).last_hidden_state, uses_amp=is_fixed)


def _eager_llama(is_fixed: bool) -> Step:
    text = torch.randint(1, 32000, (2, 2048))
    return _server(_llama(4, "sdpa" if is_fixed else "eager"), lambda model: model(text).logits)


def _resnet_training(is_fixed: bool) -> Step:
    from torchvision.models import resnet50

    layout = torch.channels_last if is_fixed else torch.contiguous_format
    images, labels = torch.randn(192, 3, 224, 224).to(memory_format=layout), torch.randint(1000, (192,))
    return _trainer(resnet50().to(memory_format=layout), lambda model: F.cross_entropy(model(images), labels))


def _lstm(is_fixed: bool) -> Step:
    size = 1504 if is_fixed else 1500
    model, sequences = nn.LSTM(size, size, num_layers=2, dtype=torch.half), torch.randn(70, 512, size).half()

    def step() -> torch.Tensor:
        model.zero_grad()
        states, _ = model(sequences)
        states.sum().backward()
        return states.detach()

    return step


def _lora(is_fixed: bool) -> Step:
    from peft import LoraConfig, get_peft_model

    lora_config, text = LoraConfig(r=8 if is_fixed else 7, target_modules="all-linear"), torch.randint(32000, (8, 1024))
    adapted = get_peft_model(_llama(2, "sdpa"), lora_config, autocast_adapter_dtype=False)
    return _trainer(adapted, lambda model: model(input_ids=text, labels=text).loss, uses_amp=False)


def _gated_mlp(is_fixed: bool) -> Step:
    width, tokens = 2736 if is_fixed else 2730, torch.randn(32768, 1024)
    layers = nn.ModuleList(nn.Linear(*sizes, bias=False) for sizes in [(1024, width), (1024, width), (width, 1024)])
    return _trainer(layers, lambda model: model[2](F.silu(model[0](tokens)) * model[1](tokens)).float().square().mean())


def _attention(is_fixed: bool) -> Step:
    q, k, v = torch.randn(3, 4, 12, 3137, 64).bfloat16()

    def step() -> torch.Tensor:
        if is_fixed:
            return F.scaled_dot_product_attention(q, k, v)
        return torch.softmax(q @ k.mT / 8, dim=-1) @ v

    return step


def _resnet_on_one_image(is_fixed: bool) -> Step:
    from torchvision.models import resnet50

    image = torch.randn(1, 3, 224, 224)
    eager = _server(resnet50(), lambda model: model(image), uses_amp=True)
    return loops.captured(eager) if is_fixed else eager


CASES = {
    "GPT-2 training": Case(_gpt2, "resize_token_embeddings(50304)"),
    "BERT in fp32": Case(_bert),
    "Llama, eager attention": Case(_eager_llama),
    "ResNet-50 training": Case(_resnet_training),
    "LSTM of 1500": Case(_lstm, "nn.LSTM(1504, 1504"),
    "LoRA of rank 7": Case(_lora, "lora_config.r = 8"),
    "Gated MLP of 2730": Case(_gated_mlp, "2736"),
    "Attention written out": Case(_attention, "scaled_dot_product_attention(q, k, v)"),
    "ResNet-50, one image": Case(_resnet_on_one_image),
    "ResNet-50 in fp32": Case(partial(loops.classifier, "resnet50", 128, 224)),
    "ConvNeXt-T in fp32": Case(partial(loops.classifier, "convnext_tiny", 64, 224)),
    "T5-small in fp32": Case(loops.t5),
    "Autoencoder": Case(loops.autoencoder),
    "ResNet-18, logged": Case(loops.logged_resnet),
    "Narrow MLP": Case(loops.narrow_mlp),
    "Recommender": Case(loops.recommender),
    "Fourier operator": Case(loops.fourier_operator),
    "GAN": Case(loops.gan),
    "Decoding": Case(lambda is_fixed: loops.decoding(_llama(4, "sdpa"), is_fixed)),
    "Trained PINN": Case(loops.trained_pinn, is_trap=True),
    "GroupNorm blocks": Case(lambda _: example_steps.group_norm(), is_trap=True),
    "Depthwise Conv3d": Case(lambda _: example_steps.video_block(), is_trap=True),
    "Nearest neighbours": Case(lambda _: example_steps.neighbours(), is_trap=True),
    "Overflow in fp16": Case(lambda _: example_steps.overflow(), is_trap=True),
}


def build(name: str, *, is_fixed: bool = False) -> Step:
    torch.manual_seed(0)
    with torch.device("cuda"):
        return CASES[name].build(is_fixed)


def _normed(inputs: int, outputs: int, window: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, window, stride, window // 2, bias=False), nn.BatchNorm2d(outputs))


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.main = nn.Sequential(_normed(inputs, outputs, 3, stride), nn.ReLU(), _normed(outputs, outputs, 3, 1))
        self.shortcut = _normed(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.relu(self.main(x) + self.shortcut(x))


def resnet18_training() -> Step:
    """A step to audit, in fp32 and NCHW so that there are fixes to measure. It needs only torch."""
    widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
    model = nn.Sequential(
        _normed(3, 64, 7, 2),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        *map(_Block, widths, widths[1:]),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(512, 1000),
    ).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    images, labels = torch.randn(64, 3, 224, 224, device="cuda"), torch.randint(1000, (64,), device="cuda")

    def step() -> None:
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()

    return step
