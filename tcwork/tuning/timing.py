"""The clocks of the machine that a step runs on, and the race that decides whether a change makes it faster."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations_with_replacement
from statistics import fmean, median, stdev

import torch

from tcwork.auditing.capture.own_process import OwnProcess
from tcwork.diagnosis.thresholds import WORTH_A_SWITCH
from tcwork.model.measurement import Device
from tcwork.sources.choice import Source
from tcwork.sources.live import TimingOnly
from tcwork.tuning.compiler import clock_without_compiling

_MOST_ROUNDS = 12


@dataclass(frozen=True)
class Machine:
    gpu: Device
    device: torch.device
    clock: Callable[[], float] = clock_without_compiling

    def now(self) -> float:
        """The time in seconds, once all queued work is done."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return self.clock()

    @cached_property
    def replays(self) -> Source:
        """A source that times single operator calls. It uses no profiler, which would slow later trials."""
        return TimingOnly(OwnProcess(uses_profiler=False))


@dataclass
class Race:
    baseline: list[float] = field(default_factory=list)
    trial: list[float] = field(default_factory=list)

    @property
    def baseline_us(self) -> float:
        return median(self.baseline)

    @property
    def trial_us(self) -> float:
        return median(self.trial)

    @property
    def gain(self) -> float:
        return 1 - median(ours / theirs for ours, theirs in zip(self.trial, self.baseline, strict=True))

    @property
    def is_won(self) -> bool:
        """Whether the gain is too large for chance, which gives one like it about once in a hundred races."""
        gains = [math.log(theirs / ours) for ours, theirs in zip(self.trial, self.baseline, strict=True)]
        if (rounds := len(gains)) < 3 or self.gain < WORTH_A_SWITCH:
            return False
        # Student's test settles steady times in a few rounds. Wilcoxon's needs more, but bears outliers.
        if fmean(gains) * math.sqrt(rounds) > (3 + 36 / (rounds - 1) ** 2) * stdev(gains):
            return True
        signs = [math.copysign(0.5, sum(pair)) for pair in combinations_with_replacement(gains, 2)]
        return sum(signs) > 2.5 * math.sqrt(rounds * (rounds + 1) * (2 * rounds + 1) / 24)

    @property
    def is_hopeless(self) -> bool:
        """Whether neither the median nor the best time gains enough. The bar rises with the first rounds."""
        best_gain, rounds = 1 - min(self.trial) / min(self.baseline), len(self.trial)
        return rounds >= 2 and max(self.gain, best_gain) < WORTH_A_SWITCH * min(rounds / 4, 1)


def race(baseline: Callable[[], float], trial: Callable[[], float], is_over: Callable[[Race], bool]) -> Race:
    """Times both until one has won. They take turns to go first, so that a drifting clock favours neither."""
    times = Race()
    for number in range(_MOST_ROUNDS):
        turns = [(baseline, times.baseline), (trial, times.trial)]
        for run, results in reversed(turns) if number % 2 else turns:
            results.append(run())
        if times.is_won or times.is_hopeless or is_over(times):
            break
    return times
