"""The layout of results, fixes and comparisons. It never runs a fix, which its caller passes in."""

from __future__ import annotations

import difflib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from tcwork.diagnosis.evidence import JudgedKernel
from tcwork.diagnosis.failure_mode import Finding
from tcwork.diagnosis.thresholds import is_host_bound
from tcwork.kinds import program_for
from tcwork.model import gpus
from tcwork.model.errors import BadInput
from tcwork.model.experiment import Experiment, describe_fields
from tcwork.model.measurement import Attempt, Stage
from tcwork.results.comparison import Comparison
from tcwork.results.fix import Fix
from tcwork.results.result import Result
from tcwork.ui import blocks, forecast_words, words
from tcwork.ui.blocks import NOTHING, Block
from tcwork.ui.plots.style import COLOURS

_REASON_LINES, _MOST_OPEN_ROWS, _MOST_WAYS = 7, 8, 3


def result_report(result: Result, fix: Fix | None, twin: Result | None = None) -> str:
    """The whole of a result as text. `twin` is the same experiment on the recorded GPU."""
    heading = f"{result.experiment.kind} {describe_fields(result.experiment.active_fields())}"
    above = summary(result) + twin_note(twin) + ignored_settings([result])
    return f"{heading}\n\n{(above + explanation(result, fix)).text}"


def summary(result: Result) -> Block:
    """What comes above a result's plot."""
    origin = ". ".join(filter(None, [words.origin(result), words.evidence(result.evidence)]))
    remarks = [*words.remarks(result), f"{origin}.", *filter(None, [result.device.software])]
    banner = blocks.banner(*words.headline(result), remarks)
    if not result.source:
        said = filter(
            None,
            [
                forecast_words.expectation(result),
                *result.notes,
                forecast_words.subject(result),
                forecast_words.timing_hint(result),
            ],
        )
        expected = blocks.note("neutral", " ".join(said))
        return banner + expected + _least_times(result) + _same_run_elsewhere(result)
    return banner + blocks.warnings(result.warnings) + _statistics(result)


def explanation(result: Result, fix: Fix | None) -> Block:
    """What comes below a result's plot."""
    if not result.source:
        return findings(result) + _nearest(result)
    least = _least_times(result) if result.correct else NOTHING
    return details(result) + least + findings(result) + (fix_note(fix) if fix else NOTHING)


def details(result: Result) -> Block:
    """The kernels that ran, or the library's words for why none did."""
    kernels = blocks.div("tcw-kernels", blocks.joined(map(_kernel, result.kernels))) if result.kernels else NOTHING
    return blocks.spaced(kernels) + blocks.spaced(_reason(result)) + blocks.spaced(_attempts(result))


def findings(result: Result) -> Block:
    if result.findings or not result.source:
        return blocks.joined(_finding(result, finding) for finding in result.findings)
    is_healthy = result.correct and result.verdict == "tensor-cores"
    said = "Nothing to fix." if is_healthy else "No known failure mode explains this."
    if result.far_faster:
        said = f"No known failure mode applies, but compare {words.fix_summary(result.far_faster)}"
    return blocks.spaced(blocks.div("tcw-finding", blocks.prose(said)))


def fix_note(fix: Fix, opening: str = "Measured fix") -> Block:
    text = words.fix_summary(fix)
    return blocks.note("good", text, opening) if fix.worked else blocks.note("neutral", text)


def twin_note(twin: Result | None) -> Block:
    """What the recorded GPU does with what this one cannot."""
    if twin is None:
        return NOTHING
    outcome = f"{words.headline(twin)[1].removesuffix('.')} ({words.outcome(twin)})"
    faster = f" There, compare {words.fix_summary(twin.far_faster)}" if twin.far_faster else ""
    return blocks.note("neutral", f"{words.origin(twin)}, for comparison: {outcome}.{faster}")


def ignored_settings(results: Sequence[Result]) -> Block:
    """Names the settings that have no effect in any of the runs, so that no result is credited to them."""
    experiments = [result.experiment for result in results]
    active = {(each.kind, name) for each in experiments for name in each.active_fields()}
    for experiment in experiments:
        if names := [name for name in experiment.ignored_fields() if (experiment.kind, name) not in active]:
            return without_effect(experiment, names)
    return NOTHING


def without_effect(experiment: Experiment, names: Sequence[str]) -> Block:
    """Says that these fields have no effect, and which one setting would give each an effect."""
    said = [f"With these settings, `{', '.join(names)}` {'has' if len(names) == 1 else 'have'} no effect."]
    for name in names:
        if ways := _ways_to_use(experiment, name)[:_MOST_WAYS]:
            said.append(f"To use `{name}`, set {' or '.join(ways)}.")
    return blocks.note("neutral", " ".join(said))


def results_table(comparison: Comparison) -> Block:
    header = ["Run", "Kernel time", "Rate", "Tensor Cores (evidence)", "Error", "Findings"]
    whole = blocks.div("tcw-results", blocks.table(header, map(_results_row, comparison, words.labels_of(comparison))))
    return blocks.folded(f"All {len(comparison)} runs", whole) if len(comparison) > _MOST_OPEN_ROWS else whole


def provenance(results: Sequence[Result]) -> Block:
    measured = [result for result in results if result.source] or results[:1]
    doubt = blocks.warnings([words.warning(*(result.measurement for result in results))])
    return doubt + blocks.joined(map(blocks.soft, dict.fromkeys(map(words.provenance, measured))))


def code_view(result: Result, fix: Fix | None) -> Block:
    """The code behind a result, after its fix as a diff."""
    shown = NOTHING
    if fix and fix.after and fix.worked:
        shown = blocks.listing("The fix", code_diff(fix.before, fix.after), "diff", "tcw-diff")
    if program_for(result.experiment):
        return shown + blocks.listing("A program that runs without tcwork", result.code, "python")
    if result.code:
        title = "The cuDNN calls that were made, apart from queries and clean-up"
        return shown + blocks.listing(title, result.code, "c")
    return shown + blocks.paragraph("No cuDNN call was made.")


def code_diff(before: Result, after: Result) -> str:
    lines = difflib.unified_diff(before.code.splitlines(), after.code.splitlines(), n=0, lineterm="")
    return "\n".join(line for line in list(lines)[2:] if not line.startswith("@@"))


def _ways_to_use(experiment: Experiment, name: str) -> list[str]:
    found = []
    for other, spec in experiment.specs().items():
        for option in spec.options:
            with suppress(BadInput):
                if name in experiment.replace(**{other: option}).active_fields():
                    found.append(f"`{other}={option}`")
    return found


def _least_times(result: Result) -> Block:
    return blocks.spaced(blocks.soft(words.least_times(result)))


def _same_run_elsewhere(result: Result) -> Block:
    same = [run for run in result.forecast.elsewhere if run.experiment.key == result.experiment.key]
    return blocks.joined(map(twin_note, same))


def _nearest(result: Result) -> Block:
    """The other recorded runs that are shown, each with its outcome, under the name of its GPU."""
    lines = defaultdict(list)
    for run in result.forecast.shown:
        if changes := describe_fields(run.experiment.changes_from(result.experiment)):
            lines[gpus.short_name(run.device.name)].append(f"`{changes}` ({words.outcome_and_cores(run)})")
    return blocks.joined(
        blocks.note("neutral", " or ".join(runs), f"Nearest recorded choices, on the {name}:")
        for name, runs in lines.items()
    ) + blocks.warnings([words.warning(*(run.measurement for run in result.forecast.shown))])


def _results_row(result: Result, label: str) -> list[str]:
    ids = ", ".join(finding.id for finding in result.findings)
    if ids and not result.source:
        ids = f"expected: {ids}"
    if result.status != "ran":
        return [label, words.outcome(result), "", "", "", ids]
    answer = {"tensor-cores": "yes", "cuda-cores": "no", "unknown": "unknown"}[result.verdict]
    cores = f"{answer} ({result.evidence})" if result.evidence else answer
    return [label, words.outcome(result), words.rate(result), cores, words.relative_error(result), ids]


def _statistics(result: Result) -> Block:
    measured = result.measurement
    if measured.gpu_us is None or measured.quartiles_us is None:
        return NOTHING
    low, high = map(words.duration, measured.quartiles_us)
    allowed = f"limit {measured.tolerance:.0e}".replace("e-0", "e-") if measured.tolerance else "must be exact"
    timed = "CUDA events" if measured.is_timed_by_events else "kernels"
    figures = [
        (words.duration(measured.gpu_us), f"{timed}; quartiles {low.split()[0]}–{high.split()[0]}"),
        (words.rate(result), _share_of_peak(result.peak_share)),
        (words.relative_error(result), f"error; {allowed}"),
    ]
    if measured.wall_us and is_host_bound(measured.wall_us, measured.gpu_us):
        figures.append((words.duration(measured.wall_us), "wall time per call"))
    return blocks.statistics(figures)


def _share_of_peak(share: float | None) -> str:
    if share is None:
        return "useful work"
    return f"{share:.0%} of Tensor Core peak" if share >= 0.01 else "<1% of Tensor Core peak"


def _kernel(kernel: JudgedKernel) -> Block:
    role, time = words.ROLES[kernel.role], words.duration(kernel.gpu_us)
    template = '<span class="tcw-swatch" style="background:{}"></span><span>{}</span> <span class="tcw-time">{}</span>'
    opening = blocks.tagged(template, COLOURS[kernel.role], role, time, lines=[f"{time:>12}  {role:20}"])
    return blocks.kernel_entry(opening, kernel.name, kernel.launches)


def _reason(result: Result) -> Block:
    lines = words.reason_lines(result)
    # cuDNN's first reason is the one that matters, and a compiler's first error.
    is_a_list = result.measurement.library_calls or result.measurement.known_stage is Stage.COMPILATION
    count = len(words.reason_opening(result)) if is_a_list else _REASON_LINES
    first, rest = blocks.preformatted("\n".join(lines[:count])), blocks.preformatted("\n".join(lines[count:]))
    return first + blocks.folded("The rest of the message", rest, in_text=True) if rest else first


def _attempts(result: Result) -> Block:
    attempts = result.measurement.attempts
    if not attempts:
        return NOTHING
    if attempts[0].stage == Stage.ALGORITHM_LIST:
        return _algorithm_list(attempts, str(result.experiment.fields()["math"]))
    rows = []
    for attempt in attempts:
        is_shown_above = attempt is attempts[-1] and _status(attempt) != "SUCCESS"
        note = "" if is_shown_above else attempt.detail.partition("\n")[0]
        rows.append([attempt.candidate, attempt.stage, _status(attempt), note])
    return blocks.table(["Tried", "Last stage", "Answer", ""], rows)


def _algorithm_list(entries: Sequence[Attempt], math: str) -> Block:
    """The algorithms that cuDNN lists. One may appear for each math type, but the call uses the descriptor's."""
    called = [entry.candidate for entry in entries if entry.chosen]
    listings = [entry for entry in entries if entry.candidate in called]
    closest = min(listings, key=lambda entry: math not in entry.detail.split(), default=None)
    rows = [
        [entry.candidate, _status(entry), entry.detail, f"← called, with {math}" if entry is closest else ""]
        for entry in entries
    ]
    supported = sum(_status(entry) == "SUCCESS" for entry in entries)
    title = f"cuDNN's v7 algorithm list: {supported} of {len(entries)} entries are supported"
    return blocks.folded(title, blocks.table(["Algorithm", "Status", "Math", ""], rows))


def _status(attempt: Attempt) -> str:
    return attempt.status.removeprefix("CUDNN_STATUS_")


def _finding(result: Result, finding: Finding) -> Block:
    said = blocks.paragraph(f"{forecast_words.doubt(result, finding)} {finding.detail} {finding.cause}".lstrip())
    if finding.expected and finding.changes:
        said += blocks.paragraph(forecast_words.change_to_try(result, finding))
    title = f"Expected, not measured: {finding.title}" if finding.expected else finding.title
    said += blocks.soft(f"Scope: {finding.holds_on}")
    return blocks.section(title, said, id=finding.id, is_open=finding is result.findings[0])
