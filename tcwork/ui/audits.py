"""The layout of an audit, or of explained text."""

from __future__ import annotations

from tcwork.auditing.ranking import AuditFinding
from tcwork.auditing.report import Audit, NamedKernel
from tcwork.auditing.rows import Row
from tcwork.diagnosis.failure_mode import CATALOGUE
from tcwork.diagnosis.kernel_names import short_name
from tcwork.model.experiment import describe_fields
from tcwork.results.fix import Fix, ReplayedFix
from tcwork.ui import audit_words, blocks, words
from tcwork.ui.audit_words import share
from tcwork.ui.blocks import NOTHING, Block

_HEADER = ("Operator", "Shapes", "Time", "Rate", "Runs on", "Findings")
_TABLES = {True: "Could use Tensor Cores", None: "Kernels of unknown purpose", False: "Cannot use Tensor Cores"}
_MOST_OPEN_ROWS, _MOST_ROWS = 12, 300


def audit_report(audit: Audit) -> str:
    return (summary(audit) + details(audit)).text


def summary(audit: Audit) -> Block:
    """What comes above an audit's plot."""
    shown = blocks.banner(*audit_words.headline(audit), audit_words.remarks(audit)) + blocks.warnings(audit.warnings)
    if audit.message:
        shown += blocks.paragraph(audit.message.meaning) + _possible_causes(audit.message.suspects)
    return shown + blocks.spaced(blocks.preformatted(audit.reason)) + _statistics(audit)


def details(audit: Audit, *, has_buttons: bool = False) -> Block:
    """What comes below an audit's plot. With `has_buttons`, the caller offers a playground for each finding."""
    findings = blocks.joined(_finding(place, audit, has_buttons) for place in range(len(audit.findings)))
    if not audit.source:
        return _listed_kernels(audit) + findings + blocks.note("neutral", audit_words.next_step(audit), "Next")
    tables = blocks.joined(_operators(audit, could_use) for could_use in _TABLES)
    next_step = blocks.note("neutral", audit_words.next_step(audit))
    # A notebook is read from the top, and a terminal from its last line.
    return findings + Block((next_step + tables).html, (tables + next_step).lines)


def label(row: Row) -> str:
    details = ", ".join(filter(None, [row.shapes if row.kind else "", row.dtype]))
    return f"{words.cut(row.operator)} ({details})" if details else words.cut(row.operator)


def _possible_causes(ids: tuple[str, ...]) -> Block:
    items = blocks.joined(
        blocks.tagged(
            "<li>{} <code>{}</code> {}</li>",
            *(mode.title, mode.id, blocks.lesson_link(mode.lesson)),
            lines=[f"  {mode.title} [{mode.id}], lesson {mode.lesson}"],
        )
        for mode in (CATALOGUE[id] for id in ids)
    )
    title = "Possible causes of this message, besides a fault in this release of the library:"
    return blocks.tagged("<p>{}</p><ul>{}</ul>", title, items, lines=["", title, *items.lines]) if ids else NOTHING


def _statistics(audit: Audit) -> Block:
    if not audit.gpu_us:
        return NOTHING
    launches = words.counted(audit.launches, "kernel launch", "kernel launches")
    copies = f", plus {words.duration(audit.copy_us)} of copies" if audit.copy_us > 0.01 * audit.gpu_us else ""
    figures = [
        (words.duration(audit.gpu_us), f"in {launches}{copies}"),
        (share(audit.matrix_us, audit), "in operators that could use Tensor Cores"),
        (share(audit.tensor_us, audit), "in Tensor Core kernels"),
    ]
    return blocks.statistics([(words.duration(audit.wall_us), "of wall time"), *figures] if audit.wall_us else figures)


def _listed_kernels(audit: Audit) -> Block:
    def entry(kernel: NamedKernel) -> Block:
        cores, time = words.CORES[kernel.verdict], "" if kernel.gpu_us is None else words.duration(kernel.gpu_us)
        opening = blocks.tagged("<b>{}</b> {}", cores, time, lines=[f"  {cores:13}{time and f'{time:>11} '}"])
        return blocks.kernel_entry(opening, kernel.name)

    longest = sorted(audit.listed, key=lambda kernel: -(kernel.gpu_us or 0))[:_MOST_ROWS]
    shown = blocks.spaced(blocks.div("tcw-names", blocks.joined(map(entry, longest)))) if longest else NOTHING
    others = len(audit.listed) - len(longest)
    return shown + blocks.soft(f"and {others:,} more, which `.kernels` and `--json` list" if others else "")


def _finding(place: int, audit: Audit, has_button: bool) -> Block:
    finding = audit.findings[place]
    said = " ".join(filter(None, [_where(finding) if audit.source else "", finding.detail, finding.cause]))
    content = blocks.paragraph(said, lesson=finding.lesson) + blocks.preformatted(finding.line)
    if finding.line:
        content += blocks.paragraph(finding.backfires, "When it backfires:")
    if place or audit.message:  # the first one's next step is the audit's, and comes last
        content += blocks.paragraph(finding.next_step)
    if finding.measured and finding.measured.after:
        tone: blocks.Tone = "good" if finding.measured.worked else "neutral"
        content += blocks.div(f"tcw-fix tcw-{tone}", blocks.paragraph(_measured(finding.measured), "Measured:"))
    if finding.experiment and audit.source and not has_button:
        content += Block(blocks.soft(f"To try it: `.findings[{place}].playground()`").html)  # only in a notebook
    content += blocks.soft(f"Scope: {finding.holds_on}")
    is_open = (finding.is_fixable or not finding.is_limit) and place < 2
    return blocks.section(finding.title, content, id=finding.id, remark=_gain(finding, audit), is_open=is_open)


def _gain(finding: AuditFinding, audit: Audit) -> str:
    def amount(microseconds: float) -> str:
        return f"{words.duration(microseconds)} ({share(microseconds, audit)})"

    if not audit.source:
        return "" if finding.message_id else "Not measured."
    if finding.idle_us:
        return f"It is idle for {words.duration(finding.idle_us)}."
    if not finding.gpu_us:
        return ""
    if finding.is_negligible and finding.is_fixable:
        at_stake_us = finding.saved_us + finding.unmeasured_us
        return f"A fix would save at most {amount(at_stake_us)}, which is too little to be worth a change."
    if not finding.is_fixable:
        remark = "this is a limit, not a mistake" if finding.is_limit else "no fix is known to be safe here"
        return f"Affects {amount(finding.gpu_us)}; {'the fix did not help' if finding.measured else remark}."
    if not finding.saved_us:
        return f"Affects {amount(finding.unmeasured_us)}; the fix was not measured."
    more = f"; another {amount(finding.unmeasured_us)} was not measured" if finding.unmeasured_us else ""
    return f"Measured in isolation, the fix saves {amount(finding.saved_us)} of kernel time{more}."


def _where(finding: AuditFinding) -> str:
    row, others = finding.suspects[0].row, len(finding.suspects) - 1
    if not row.operator:
        return f"It is at `{row.where}`." if row.where else ""
    place = f" at `{row.where}`" if row.where else ""
    return f"In {label(row)}{place}" + (f". It shows in {words.counted(others, 'other row')} too." if others else ".")


def _measured(fix: Fix | ReplayedFix) -> str:
    """Describes the measured fix, without its error: random data says nothing about the user's."""
    assert fix.after
    if isinstance(fix, ReplayedFix):
        origin = words.measured_on(fix.source, fix.before.device) + words.older_method(fix.before)
    elif fix.before.status != "ran":
        return f"{words.fix_summary(fix)} {words.origin(fix.before)}, on random data."
    else:
        origin = words.origin(fix.before)
    times = " → ".join(words.duration(run.gpu_us or 0) for run in (fix.before, fix.after))
    outcome = f"{words.times(fix.speedup or 1)} faster" if fix.worked else "which is no gain"
    said = (
        f"One such call with `{describe_fields(fix.changes)}`: {times}, {outcome}. {origin}, alone and on random data."
    )
    return " ".join([said, *(fix.costs if fix.worked else ()), *fix.warnings])


def _operators(audit: Audit, could_use: bool | None) -> Block:
    def table(some: list[Row]) -> Block:
        return blocks.table(_HEADER, (_cells(row, audit) for row in some))

    rows = [row for row in audit.rows if row.could_use is could_use and row.kernels]
    if not rows:
        return NOTHING
    content, rest = table(rows[:_MOST_OPEN_ROWS]), rows[_MOST_OPEN_ROWS:]
    if rest:
        beyond = blocks.soft("The others are in `.rows`." if len(rest) > _MOST_ROWS else "")
        content += blocks.folded(f"and {len(rest):,} more", table(rest[:_MOST_ROWS]) + beyond)
    time = f": {share(sum(row.gpu_us for row in rows), audit)} of the time" if audit.gpu_us else ""
    return blocks.section(_TABLES[could_use] + time, content, is_open=bool(could_use), style="tcw-operators")


def _cells(row: Row, audit: Audit) -> list[Block]:
    """The cells of a row, each as a line and a lesser one below it."""
    longest = max(row.kernels, key=lambda kernel: (kernel.verdict == row.verdict, kernel.gpu_us)).name
    cells = [
        (words.cut(row.operator), words.cut(row.where, 80)),
        (row.shapes, ", ".join(filter(None, [row.dtype, words.counted(row.calls, "call")]))),
        (words.duration(row.gpu_us) if audit.gpu_us else "", share(row.gpu_us, audit)),
        _rates(row),
        (f"{words.CORES[row.verdict]} ({row.evidence})", words.cut(short_name(longest))),
        (", ".join(finding.id for finding in row.findings), ""),
    ]
    return [blocks.tagged('{}<div class="tcw-soft">{}</div>', *cell, lines=cell) for cell in cells]


def _rates(row: Row) -> tuple[str, str]:
    if row.tflops is None or row.gb_per_s is None:
        return "", ""
    rates = f"{words.tera_rate(row.tflops, 'OP/s' if row.dtype == 'int8' else 'FLOP/s')}, {row.gb_per_s:,.0f} GB/s"
    return rates, f"{row.roofline.share:.0%} of the roofline ({row.roofline.limit})" if row.roofline else ""
