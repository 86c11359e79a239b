"""Tunes the ten scripts in `user_scripts`, applies each diff with `patch`, and times that against an expert's edits."""

from __future__ import annotations

import shutil
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tcwork.commands.bench.ladder_table import markdown_row
from tcwork.tuning import Settings
from tcwork.tuning.scripts import sources
from tcwork.tuning.scripts.runs import Job, running
from tcwork.tuning.scripts.tuner import job_for, tune_script

FOLDER = Path(__file__).with_name("user_scripts")
_LEAST_SHARE, _REPORTED_WITHIN, _MOST_SECONDS, _SIDE_BY_SIDE = 0.85, 0.15, 60, 6
_TITLES = "Script", "As written", "Expert", "Reported", "Patched", "Saving", "Tuning", "Advice", "Targets"
_CAN_GAIN = 0.1  # of the time, that the expert must save

_FLAGS = 'torch.set_float32_matmul_precision("high"); torch.backends.cudnn.benchmark = True'
_BF16 = 'torch.autocast("cuda", torch.bfloat16, cache_enabled=False)'
# Captures `step(*inputs)`, and gives a function that copies new inputs in and replays it.
_GRAPHED = """\
def graphed(step, *inputs):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step(*inputs)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        outputs = step(*inputs)
    def replay(*given):
        for static, new in zip(inputs, given):
            static.copy_(new)
        graph.replay()
        return outputs
    return replay
"""
_GAN_LOOP = "for epoch in range(100):\n    for real in images[torch.randperm(len(images))].split(128):"
_DECODING = f"""\
{_GRAPHED}
from transformers import StaticCache
cache, slots = StaticCache(config=config, max_cache_len=160), torch.arange(160, device=device)
token, position = torch.ones(4, 1, dtype=torch.long, device=device), torch.full((1, 1), 128, device=device)
torch.set_grad_enabled(False)
def decode():
    mask = (slots <= position)[None, None]
    token.copy_(model(token, position_ids=position, attention_mask=mask, past_key_values=cache).logits.argmax(-1))
    position.add_(1)
model(token.expand(4, 128), past_key_values=cache)
replay = graphed(decode)
def answer(prompt):
    cache.reset()
    token.copy_(model(prompt, past_key_values=cache, logits_to_keep=1).logits.argmax(-1))
    position.fill_(128)
    tokens = [token.clone()]
    for _ in range(23):
        replay()
        tokens.append(token.clone())
    return torch.cat([prompt, *tokens], 1)
with open("""


class Case(NamedTuple):
    expert: dict[str, str]  # the text to replace, and its replacement; none of it compiles
    args: tuple[str, ...] = ()
    needs_fp32: bool = False


CASES = {
    "cifar.py": Case(
        {
            "shuffle=True)": "shuffle=True, drop_last=True, num_workers=12, pin_memory=True, persistent_workers=True)",
            "5e-4)": f"""5e-4, fused=True)
    {_FLAGS}
    model.to(memory_format=torch.channels_last).forward = {_BF16}(model.forward)
    torch.cuda.make_graphed_callables(model, (torch.randn(args.batch_size, 3, 32, 32, device=device),))""",
        },
        ("--batch-size", "256", "--out", "runs/first"),
    ),
    "gpt.py": Case({"0.95))": f"0.95), fused=True)\n{_FLAGS}\nmodel.forward = {_BF16}(model.forward)"}),
    "dcgan.py": Case(
        {
            "0.999))": "0.999), fused=True, capturable=True)",
            _GAN_LOOP: f"""{_FLAGS}\n{_GRAPHED}
for net in netG, netD:
    net.to(memory_format=torch.channels_last).forward = {_BF16}(net.forward)
def step(real):
    with torch.enable_grad():""",
            "        G_losses.append": f"""        return errG.detach(), errD_real.detach(), errD_fake.detach()
replay = graphed(step, images[:128].clone())
{_GAN_LOOP}
        errG, errD_real, errD_fake = replay(real)
        G_losses.append""",
            ".view(-1)": ".view(-1).float()",
            "(fixed_noise).cpu()": "(fixed_noise).float().cpu()",
        }
    ),
    "lit_classifier.py": Case({"devices=1": 'devices=1, precision="bf16-mixed"', ".lr)": ".lr, fused=True)"}),
    "finetune.py": Case({"save_steps=200,": "save_steps=200, bf16=True, tf32=True,"}),
    "answer.py": Case({"with open(": _DECODING}),
    "segment.py": Case(
        {
            "UNet().to(self.device)": f"UNet().to(self.device, memory_format=torch.channels_last); {_FLAGS}",
            "1e-4)": "1e-4, fused=True)",
        }
    ),
    "pinn.py": Case(
        {
            "1e-3)": "1e-3, fused=True, capturable=True)",
            "for it in range(20000):": f"{_GRAPHED}\ndef step():",
            "    if it %": "    return loss.detach()\nreplay = graphed(step)\nfor it in range(20000):\n"
            "    loss = replay()\n    if it %",
        },
        needs_fp32=True,
    ),
    "embed.py": Case({"torch.inference_mode()": f"torch.inference_mode(), {_BF16}"}, ("vectors.db",)),
    "churn.ipynb": Case(
        {
            "lr=1e-4)": f"""lr=1e-4, fused=True, capturable=True)\n{_FLAGS}\n{_GRAPHED}
def step(x, y):
    optimizer.zero_grad()
    loss = loss_fn(model(x), y)
    loss.backward()
    optimizer.step()
    return loss.detach()
replay = graphed(step, X[:512].clone(), y[:512].clone())""",
            "len(X), 512)": "len(X) - 511, 512)",
            "loss_fn(model(xb), yb)\n        optimizer.zero_grad()\n"
            "        loss.backward()\n        optimizer.step()": ("replay(xb, yb)"),
        }
    ),
}


def experts_units(script: Path) -> dict[str, str]:
    units = sources.units_of(script)
    for old, new in CASES[script.name].expert.items():
        if not any(old in text for text in units.values()):
            raise ValueError(f"{script.name} does not hold {old!r}.")
        units = {unit: text.replace(old, new) for unit, text in units.items()}
    return units


def _wall_ms(job: Job, **changes: object) -> float:
    with running(job, lambda _: None) as runs:
        return float(runs.run("", **changes).wall_us / 1e3)


def script_row(name: str, turn: threading.Lock) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        case, script = CASES[name], Path(shutil.copy(FOLDER / name, folder))
        job = replace(job_for(script, list(case.args)), turn=turn)
        tuning = tune_script(job, Settings())
        print(tuning, file=sys.stderr, flush=True)
        written = ours = tuning.before_us / 1e3
        expert = _wall_ms(job, edited=experts_units(script))
        if tuning.diff:
            subprocess.run(["patch", "-s", "-p1", "-d", tuning.folder], input=tuning.diff.encode(), check=True)
            ours = _wall_ms(job)
    share = (written - ours) / (written - expert) if expert < (1 - _CAN_GAIN) * written else None
    seconds, reported = tuning.seconds - tuning.startup_seconds, tuning.after_us / 1e3
    missed = {
        "harm": ours > 1.05 * written or (case.needs_fp32 and any(each.costs_precision for each in tuning.changes)),
        "saving": share is not None and share < _LEAST_SHARE,
        "report": abs(ours / reported - 1) > _REPORTED_WITHIN,
        "time": seconds > _MOST_SECONDS,
    }
    return [
        f"`{name}`",
        *(f"{ms:.2f}" for ms in (written, expert, reported, ours)),
        "–" if share is None else f"{share:.0%}",
        f"{seconds:.0f} s",
        ", ".join(change.id for change in tuning.changes) or "none",
        f"MISSES {', '.join(key for key in missed if missed[key])}" if any(missed.values()) else "met",
    ]


def print_table(names: list[str]) -> None:
    """The scripts start up side by side, and take turns on the GPU."""
    print(markdown_row(_TITLES), markdown_row(["---"] * len(_TITLES)), sep="\n")
    turn = threading.Lock()
    with ThreadPoolExecutor(_SIDE_BY_SIDE) as pool:
        rows = {pool.submit(script_row, name, turn): name for name in names}
        for row in as_completed(rows):
            failure = [f"`{rows[row]}`", f"MISSES: {str(row.exception())!r}"]
            print(markdown_row(failure if row.exception() else row.result()), flush=True)


if __name__ == "__main__":
    print_table(sys.argv[1:] or list(CASES))
