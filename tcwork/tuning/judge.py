"""Decides whether a step's results are still right."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from operator import attrgetter
from statistics import fmean
from typing import NamedTuple

from tcwork.tuning import Settings
from tcwork.tuning.compiler import eagerly
from tcwork.tuning.outputs import Difference, Outputs, Part
from tcwork.tuning.patching import Setup, has_a_graph
from tcwork.tuning.randomness import with_other_masks, with_rounding_noise
from tcwork.tuning.resolution import Blur, BlurWatcher, blur_in_outputs
from tcwork.tuning.runner import Context, Runner
from tcwork.tuning.survey import Survey
from tcwork.tuning.training import on_half_of_the_batch, with_a_nudged_batch

_ONE_GRADIENT = 10  # times the tolerance; a single gradient is much noisier than all of them together
_OVER_NOISE, _FAR_OVER_NOISE = 1.5, 100
_NEVER_SUSPECT = 1e-3
_MUCH_LESS, _NO_MORE = 1 / 3, 1.25  # than another batch moves the gradients
_UNRELATED = math.sqrt(2)  # the distance of unrelated gradients; more shows only that the batch was memorized
_OVER_A_NUDGE, _OVER_OTHER_MASKS = 2, 2
_ROUNDINGS = 4  # in a nudge for a network with batch norm, which amplifies those of all its first layers
_PAIRED_STEPS, _REPLAYS = 5, 3
_SIZE = attrgetter("size")
_NARROWEST_FIRST = {"autocast-bf16": "bf16", "autocast-fp16": "fp16", "tf32": "tf32"}
_NEAR_TIES = "The scores agree, but in 16 bits a near tie can come out otherwise, and some integers differ."
_ON_DERIVATIVES = (
    "The loss is on derivatives. As training drives it towards 0, the error of a narrower type grows, and no trial "
    "can show how far."
)
# Kernels that add with atomics differ a little from run to run. Another batch differs by far more.
_REPEATS_WITHIN = {"returned": 0.015, "module": 0.015, "gradients": 0.2, "integers": 0, "one gradient": math.inf}


class Agreement(NamedTuple):
    difference: float | None  # the largest of those that were held to the tolerance
    complaint: str = ""
    remark: str = ""


class Judge:
    def __init__(self, runner: Runner, survey: Survey) -> None:
        self._runner, self._tolerance = runner, runner.settings.tolerance
        self.reference: Outputs = runner.outputs(())
        again = runner.outputs(())
        # A variable that differs between like calls is a log, and not a result.
        self.reference.forget_variables({found.where for found in _beyond_repeating(self._differences(again))})
        self._between_runs = self._differences(again)
        if survey.generates:  # a kernel that adds in any order can tip a near tie, and all later tokens with it
            self._between_runs = _before_any_choice(self._between_runs)
        is_strict = self._tolerance < Settings.tolerance  # the user wants these very numbers
        self._trains = bool(self.reference.losses and survey.optimizers) and not (is_strict or survey.takes_derivatives)
        self._needs_fp32 = (
            bool(self.reference.losses) and survey.takes_derivatives and self._tolerance <= Settings.tolerance
        )
        self._is_in_16_bits = survey.is_in_16_bits and not is_strict
        self._has_batch_norm = any("batch_norm_backward" in seen.call.name for seen in survey.log)
        self._paired_runs: dict[str, tuple[bool, str]] = {}  # by the narrower type
        self._blurs: dict[str, Blur] = {}

    @property
    def failure_to_repeat(self) -> str:
        """How two runs from the same state differ, in words. Empty if they agree."""
        changed = _beyond_repeating(self._between_runs)
        return _in_words(changed[0]) if changed else ""

    def compare(self, setup: Setup, outputs: Outputs) -> Agreement:
        agreement = self._by_differences(setup, outputs)
        if agreement.complaint and self._runner.keeps_dropout(setup):
            return self._beside_other_masks(setup, outputs)
        dtype = next((dtype for id, dtype in _NARROWEST_FIRST.items() if any(each.id == id for each in setup)), None)
        if not dtype or agreement.difference is None:  # which is an inf or a NaN
            return agreement
        if self._needs_fp32:
            return Agreement(agreement.difference, agreement.complaint or _ON_DERIVATIVES)
        blur = self._blur(setup, outputs, dtype)  # its complaint comes first, since it names a cause and a fix
        return Agreement(*blur) if blur.size > self._tolerance else agreement

    def check_replay(self, setup: Setup) -> str:
        """How a replay of the setup's CUDA graphs differs from its plain call. Empty if they agree."""
        if not has_a_graph(setup):
            return ""
        plain = self._runner.effects(setup, is_replayed=False)
        for _ in range(_REPLAYS):
            changed = _beyond_repeating(self._runner.effects(setup, is_replayed=True).differences_from(plain))
            if not changed or any(found.part != "integers" for found in changed):
                break
            # Choices that differ between plain calls too, as sampled tokens can, say nothing about the graph.
            if _beyond_repeating(self._runner.effects(setup, is_replayed=False).differences_from(plain)):
                return ""
        return f"In a replay, {_in_words(changed[0])}." if changed else ""

    def _by_differences(self, setup: Setup, outputs: Outputs) -> Agreement:
        narrower = [each.id for each in setup if each.costs_precision]
        differences = self._differences(outputs)
        held, remark, complaints = [], "", []
        if self._is_in_16_bits and not narrower and (scores := _before_any_choice(differences)) is not differences:
            differences, remark = scores, _NEAR_TIES
        for found in differences:
            is_over = found.size > self._limit(found)
            may_be_noise = found.part not in ("returned", "integers") or (self._is_in_16_bits and not narrower)
            if is_over and may_be_noise and found.size <= _OVER_NOISE * self._noise(found):
                if found.part != "one gradient":
                    remark = (
                        f"{_sentence(found)}. That is within rounding noise: adding such noise to the original step "
                        f"gives a change of {self._noise(found):.1e}."
                    )
            elif is_over:
                complaints.append(found)
            elif not narrower and self._is_beyond_rounding(found):
                return Agreement(
                    found.size, f"{_sentence(found)}, far more than rounding explains: it computes something else."
                )
            elif found.part != "one gradient":
                held.append(found.size)
        if not complaints:
            return Agreement(max(held, default=0.0), remark=remark)
        worst = max(complaints, key=_gravity)
        if narrower and self._trains and math.isfinite(worst.size):
            return self._as_training(setup, max(narrower, key=lambda id: id != "tf32"), outputs)
        return Agreement(worst.size if math.isfinite(worst.size) else None, self._complaint(worst))

    def _beside_other_masks(self, setup: Setup, outputs: Outputs) -> Agreement:
        """Compiled code draws its own dropout masks, so it may differ from eager code as much as other masks do."""
        with eagerly():
            eager = self._runner.outputs(setup)
            redrawing = with_other_masks(self._runner.machine.device), with_rounding_noise(sets_switches=False)
            redrawn = self._runner.outputs(setup, *redrawing)
        worst, by_masks = (
            max((found for found in each.differences_from(eager) if found.part != "one gradient"), key=_SIZE)
            for each in (outputs, redrawn)
        )
        said = f"{_sentence(worst)}, and other dropout masks give {by_masks.size:.1e}."
        if math.isfinite(worst.size) and worst.size <= max(_OVER_OTHER_MASKS * by_masks.size, self._tolerance):
            return Agreement(None, remark=f"{said} Compiled code draws its own, so a small error would not show.")
        return Agreement(worst.size if math.isfinite(worst.size) else None, said)

    def _blur(self, setup: Setup, outputs: Outputs, dtype: str) -> Blur:
        if not self.reference.losses:
            return blur_in_outputs(outputs, self.reference, dtype)
        if dtype not in self._blurs:
            watcher = BlurWatcher(dtype, self._tolerance)
            self._runner.outputs(setup, watcher.watching(self._runner.models.values()))
            self._blurs[dtype] = watcher.worst
        return self._blurs[dtype]

    def _as_training(self, setup: Setup, dtype: str, outputs: Outputs) -> Agreement:
        """Judges a narrower type by what training depends on: the loss, and the gradients beside a batch's noise."""
        loss = _change_in_losses(outputs.losses, self.reference.losses)
        if not self._is_the_same(loss, lambda: _change_in_losses(self._nudged.losses, self.reference.losses)):
            return Agreement(loss, f"It changes the loss by {loss:.1e}, and the limit is {self._tolerance:g}.")
        differences = self._differences(outputs)
        moved = _largest(differences, "gradients")
        by_a_batch = min(_largest(self._by_another_batch, "gradients"), _UNRELATED)
        said = f"It moves the gradients by {moved:.2g}, and another batch by about {by_a_batch:.2g}."
        if moved > max(_MUCH_LESS * by_a_batch, self._tolerance):
            # In a new deep network, the slightest change to the batch gives quite other gradients.
            nudged = _largest(self._differences(self._nudged), "gradients") if moved <= _NO_MORE * by_a_batch else 0
            if moved > _OVER_A_NUDGE * nudged:
                return Agreement(moved, said)
            said += f" A trace of noise in the batch moves them by {nudged:.2g}."
        limit = max(_NO_MORE * _largest(self._by_another_batch, "one gradient"), _ONE_GRADIENT * self._tolerance)
        for found in differences:
            if found.part == "one gradient" and found.size > limit:
                return Agreement(
                    found.size, f"It moves {found.where} by {found.size:.2g}, more than another batch does."
                )
        if dtype not in self._paired_runs:
            self._paired_runs[dtype] = self._paired_run(setup)
        is_passed, verdict = self._paired_runs[dtype]
        return Agreement(moved, remark=f"{said} {verdict}") if is_passed else Agreement(moved, verdict)

    def _paired_run(self, setup: Setup) -> tuple[bool, str]:
        """Trains for a few steps with the changes and without, and says whether the loss is the same."""
        if self._paired_steps < 2:
            return False, "Only a run of several steps could show that it is harmless, and this step allows none."
        change = _change_in_losses(self._runner.losses(setup, self._paired_steps), self._plain_losses)
        said = f"In a run of {self._paired_steps} steps it changes the loss by {change:.1e}"
        if not change <= self._tolerance and self._is_the_same(change, lambda: self._change_in_losses_by_a_nudge):
            return True, f"{said}, and a trace of noise in the batch by {self._change_in_losses_by_a_nudge:.1e}."
        return change <= self._tolerance, f"{said}."

    def _is_the_same(self, change_in_loss: float, by_a_nudge: Callable[[], float]) -> bool:
        """Whether a loss is the same. A new network with batch norm soon fits the very rounding of a fixed batch.

        Any other network whose loss a nudge changes, such as one that takes coordinates, does need its precision.
        """
        return change_in_loss <= self._tolerance or (
            self._has_batch_norm and change_in_loss <= _OVER_A_NUDGE * by_a_nudge()
        )

    @cached_property
    def _paired_steps(self) -> int:
        return self._runner.calls_in_a_row(_PAIRED_STEPS)

    @cached_property
    def _plain_losses(self) -> list[float]:
        return self._runner.losses((), self._paired_steps)

    @cached_property
    def _change_in_losses_by_a_nudge(self) -> float:
        nudged = self._runner.losses((), self._paired_steps, self._nudging())
        return _change_in_losses(nudged, self._plain_losses)

    @cached_property
    def _by_another_batch(self) -> list[Difference]:
        real = self._differences(self._runner.outputs((), batch=1)) if self._runner.settings.use_batch else []
        if _largest(real, "gradients") > self._tolerance:  # else there is only one batch
            return real
        # Half of a batch is as far from the whole as the whole is from the mean of all batches.
        halved = self._differences(self._runner.outputs((), on_half_of_the_batch()))
        return [found._replace(size=math.sqrt(2) * found.size) for found in halved]

    @cached_property
    def _nudged(self) -> Outputs:
        return self._runner.outputs((), self._nudging())

    def _nudging(self) -> Context:
        return with_a_nudged_batch(self._runner.models.values(), _ROUNDINGS if self._has_batch_norm else 1)

    def _differences(self, outputs: Outputs) -> list[Difference]:
        return outputs.differences_from(self.reference)

    def _limit(self, found: Difference) -> float:
        return self._tolerance * {"integers": 0, "one gradient": _ONE_GRADIENT}.get(found.part, 1)

    def _is_beyond_rounding(self, found: Difference) -> bool:
        is_visible = found.part in ("returned", "module") and found.size > _NEVER_SUSPECT
        return is_visible and 0 < _FAR_OVER_NOISE * self._noise(found) < found.size

    def _noise(self, found: Difference) -> float:
        """How far rounding alone moves such results. In a new deep network, it gives quite other gradients."""
        return _largest(self._rounding_noise, found.part)

    @cached_property
    def _rounding_noise(self) -> list[Difference]:
        noise = with_rounding_noise(sets_switches=not self._runner.trials.has_company)
        return self._between_runs + _before_any_choice(self._differences(self._runner.outputs((), noise)))

    def _complaint(self, found: Difference) -> str:
        if found.part == "integers" or not math.isfinite(found.size):
            return f"{_sentence(found)}."
        said = f"It changes {found.where} by {found.size:.1e}, and the limit is {self._limit(found):g}."
        if found.size <= _OVER_NOISE * self._noise(found):
            said += f" The step's own rounding noise is {self._noise(found):.1e}, so consider a larger `tolerance`."
        return said


def _before_any_choice(differences: list[Difference]) -> list[Difference]:
    """Where rounding has picked another token or class, leaves out that choice and the calls that may follow from it.

    The models' scores are compared instead, if there are any, up to the first call in which they differ at all.
    """
    has_other_choices = any(found.part == "integers" and found.size > 0 for found in differences)
    if not (has_other_choices and any(found.part == "module" for found in differences)):
        return differences
    last = min((_call_of(found) for found in differences if found.part == "module" and found.size > 0), default=1)
    return [found for found in differences if found.part != "integers" and _call_of(found) <= last]


def _call_of(found: Difference) -> int:
    return getattr(found.where, "call", 1)


def _gravity(found: Difference) -> tuple[bool, bool, bool, float]:
    return not math.isfinite(found.size), found.part == "integers", found.part != "one gradient", found.size


def _largest(differences: list[Difference], part: Part) -> float:
    return max((found.size for found in differences if found.part == part and math.isfinite(found.size)), default=0)


def _change_in_losses(now: list[float], before: list[float]) -> float:
    if len(now) != len(before):
        return math.inf
    return fmean(abs(new - old) for new, old in zip(now, before, strict=True)) / (fmean(map(abs, before)) or math.nan)


def _beyond_repeating(differences: list[Difference]) -> list[Difference]:
    return [found for found in differences if found.size > _REPEATS_WITHIN[found.part]]


def _sentence(found: Difference) -> str:
    said = _in_words(found)
    return said[0].upper() + said[1:]


def _in_words(found: Difference) -> str:
    if not math.isfinite(found.size):
        return f"there is a new inf or NaN, or another shape, in {found.where}"
    if found.part == "integers":
        return f"{100 * found.size:.3g}% of the integers in {found.where} differ"
    return f"there is a change of {found.size:.1e} in {found.where}"
