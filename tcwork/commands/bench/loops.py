"""Steps as people write them in ordinary training scripts, for the benchmark of `tc.tune`.

Each takes whether to give the reference form, which is an expert's without torch.compile.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

Step = Callable[[], object]


def captured(step: Step) -> Step:
    """The step as a CUDA graph, captured by hand."""
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        for _ in range(3):
            step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        step()
    return lambda: (graph.replay(), step)  # which keeps the weights alive


def _adam(weights: Iterable[torch.Tensor], is_fixed: bool, rate: float = 1e-4) -> torch.optim.Optimizer:
    return torch.optim.Adam(weights, rate, fused=is_fixed or None, capturable=is_fixed)


def _bf16(is_fixed: bool) -> Any:
    return torch.autocast("cuda", torch.bfloat16, cache_enabled=False) if is_fixed else torch.enable_grad()


def _training(model: nn.Module, loss_of: Callable[[Any], torch.Tensor], is_fixed: bool) -> Step:
    optimizer = _adam(model.parameters(), is_fixed)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        with _bf16(is_fixed):
            loss = loss_of(model)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def classifier(name: str, batch: int, pixels: int, is_fixed: bool) -> Step:
    from torchvision.models import get_model

    layout = torch.channels_last if is_fixed else torch.contiguous_format
    images, labels = torch.randn(batch, 3, pixels, pixels).to(memory_format=layout), torch.randint(1000, (batch,))
    model = get_model(name).to(memory_format=layout)
    return _training(model, lambda model: F.cross_entropy(model(images), labels), is_fixed)


def logged_resnet(is_fixed: bool) -> Step:
    """It reads its loss back, so only the model can be a graph."""
    if is_fixed:
        return captured(classifier("resnet18", 256, 64, True))
    step: Any = classifier("resnet18", 256, 64, False)
    return lambda: step().item()


def t5(is_fixed: bool) -> Step:
    from transformers import T5Config, T5ForConditionalGeneration

    model, (source, target) = (
        T5ForConditionalGeneration(T5Config(decoder_start_token_id=0)),
        torch.randint(1, 32000, (2, 48, 256)),
    )
    return _training(model, lambda model: model(source, labels=target, use_cache=False).loss, is_fixed)


def narrow_mlp(is_fixed: bool) -> Step:
    model = nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(256, 256), nn.ReLU())))
    inputs, targets = torch.randn(2, 256, 256)
    step = _training(model, lambda model: F.mse_loss(model(inputs), targets), is_fixed)
    return captured(step) if is_fixed else step


def autoencoder(is_fixed: bool) -> Step:
    class Autoencoder(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.halves = nn.ModuleList(
                nn.Sequential(
                    nn.Linear(first, 4096), nn.ReLU(), nn.Linear(4096, 4096), nn.ReLU(), nn.Linear(4096, last)
                )
                for first, last in ((1024, 256), (128, 1024))
            )

        def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
            mean, spread = self.halves[0](x).chunk(2, 1)
            return self.halves[1](mean + torch.randn_like(mean) * spread.exp()), mean, spread

    def loss_of(model: nn.Module) -> torch.Tensor:
        copy, mean, spread = model(pixels)
        divergence = ((mean.square() + (2 * spread).exp()) / 2 - spread).mean()
        return F.binary_cross_entropy_with_logits(copy, pixels) + divergence

    pixels = torch.rand(8192, 1024)
    return _training(Autoencoder(), loss_of, is_fixed)


def recommender(is_fixed: bool) -> Step:
    """Most of its time goes to the optimizer, which passes over every row of the tables."""
    tables = (nn.Embedding(200_000, 64) for _ in range(24))
    parts = nn.ModuleList([*tables, nn.Sequential(nn.Linear(24 * 64, 1024), nn.ReLU(), nn.Linear(1024, 1))])
    ids, clicks = torch.randint(200_000, (24, 8192)), torch.rand(8192, 1).round()

    def loss_of(model: nn.ModuleList) -> torch.Tensor:
        features = torch.cat([table(column) for table, column in zip(model, ids, strict=False)], 1)
        return F.binary_cross_entropy_with_logits(model[-1](features), clicks)

    step = _training(parts, loss_of, is_fixed)
    return captured(step) if is_fixed else step


def fourier_operator(is_fixed: bool) -> Step:
    """Its complex weights rule out bf16 and a fused optimizer."""

    class Spectral(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.local, self.modes = nn.Conv2d(64, 64, 1), nn.Parameter(torch.rand(64, 64, 16, 16).cfloat() / 64**2)

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            low = torch.einsum("bixy,ioxy->boxy", torch.fft.rfft2(x)[..., :16, :16], self.modes)
            return F.gelu(torch.fft.irfft2(low, x.shape[-2:]) + self.local(x))

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss = F.mse_loss(model(fields), targets)
        loss.backward()
        optimizer.step()
        return loss.detach()

    model, (fields, targets) = nn.Sequential(*(Spectral() for _ in range(4))), torch.randn(2, 16, 64, 48, 48)
    optimizer = torch.optim.Adam(model.parameters(), capturable=is_fixed)
    return captured(step) if is_fixed else step


def gan(is_fixed: bool) -> Step:
    def stage(convolution: Any, inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(convolution(inputs, outputs, 4, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.LeakyReLU())

    ups, downs = (128, 512, 256, 128, 64), (3, 64, 128, 256, 512)
    artist = nn.Sequential(*(stage(nn.ConvTranspose2d, *pair) for pair in pairwise(ups)))
    critic = nn.Sequential(*(stage(nn.Conv2d, *pair) for pair in pairwise(downs)))
    artist.extend([nn.ConvTranspose2d(64, 3, 4, 2, 1), nn.Tanh()])
    critic.append(nn.Conv2d(512, 1, 4))
    for model in (artist, critic) if is_fixed else ():
        model.to(memory_format=torch.channels_last)
    for_artist, for_critic = (_adam(model.parameters(), is_fixed) for model in (artist, critic))
    real = torch.rand(128, 3, 64, 64) * 2 - 1

    def step() -> tuple[torch.Tensor, ...]:
        with _bf16(is_fixed):
            fake = artist(torch.randn(len(real), 128, 2, 2, device=real.device))
            caught = F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean()
        for_critic.zero_grad()
        caught.backward()
        for_critic.step()
        with _bf16(is_fixed):
            fooled = F.softplus(-critic(fake)).mean()
        for_artist.zero_grad()
        fooled.backward()
        for_artist.step()
        return caught.detach(), fooled.detach()

    return captured(step) if is_fixed else step


def decoding(model: Any, is_fixed: bool) -> Step:
    """The reference has a loop of its own, around a static cache and a graph of one token."""
    from transformers import StaticCache

    prompt, new = torch.randint(1, 32000, (4, 64)), 16
    model.eval().generation_config.update(eos_token_id=None, pad_token_id=0, use_cache=True)
    if not is_fixed:
        return lambda: model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=new)
    cache, slots = StaticCache(config=model.config, max_cache_len=64 + new), torch.arange(64 + new)
    token, position = prompt[:, :1].clone(), prompt.new_zeros(1, 1)

    @torch.no_grad()
    def next_token(tokens: torch.Tensor, **options: Any) -> None:
        token.copy_(model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1, **options).logits.argmax(-1))
        position.add_(tokens.shape[1])

    next_token(prompt)
    replay = captured(lambda: next_token(token, position_ids=position, attention_mask=(slots <= position)[None, None]))

    def step() -> torch.Tensor:
        cache.reset()
        position.zero_()
        next_token(prompt)
        return torch.cat([token.clone(), *((replay(), token.clone())[1] for _ in range(new - 1))], 1)

    return step


def trained_pinn(_: bool) -> Step:
    """A network that has learnt to solve u'' = -sin x. Its gradient is now a small difference of large terms."""
    model = nn.Sequential(nn.Linear(1, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 1))
    optimizer, points = torch.optim.Adam(model.parameters(), 1e-3, fused=True), torch.rand(512, 1) * 6 - 3

    def step() -> float:
        x = points.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
        loss = F.mse_loss(curvature, -points.sin())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return float(loss.item())

    for _number in range(400):
        step()
    points = torch.rand(2**17, 1) * 6 - 3
    return step
