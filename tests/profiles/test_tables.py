"""A table gives the same kernels and total however it was copied, or else a refusal."""

import csv
import gzip
import io
import random
import re
import textwrap
from pathlib import Path

import pytest

import tcwork as tc
from tcwork.profiles import files, unusable
from tcwork.ui import audit_words
from tests.support.traces import FAST, FPROP, NARROW, RELU, SGEMM, TRANSPOSE

TABLES = Path(__file__).parents[1] / "data" / "inputs" / "tables"
NAMES = [SGEMM, FAST, NARROW, RELU, TRANSPOSE, FPROP, "my_kernel", "add(int, float *, float *)"]
PREFIXES = ["", "", "[rank0]: ", "trainer-1  | ", "2026-03-02 11:20:05,{} INFO ", "> ", "    ", "(Worker pid=7) # "]
LOCALES = [(".", ""), (".", ","), (",", "."), (",", ""), (".", "’"), (",", "\N{NARROW NO-BREAK SPACE}")]


def kernels(rng):
    """Each with its total in nanoseconds, and its launches."""
    return [(name, rng.randrange(10, 10**6) * 1000, rng.choice([1, 2, 1000])) for name in rng.sample(NAMES, 5)]


def nsys(rows, number, rng):
    unit, scale, decimals = rng.choice([("ns", 1, 0), ("ns", 1, 1), ("us", 1e3, 1), ("ms", 1e6, 4)])
    total = sum(ns for _, ns, _ in rows)
    table = [["Time (%)", f"Total Time ({unit})", "Instances", f"Avg ({unit})", "Name"]]
    for name, ns, count in rows:
        figures = [(100 * ns / total, 1), (ns / scale, decimals), (count, 0), (ns / count / scale, 1)]
        table.append([*(number(*figure) for figure in figures), name])
    return table


def pytorch(rows, number, _):
    total = sum(ns for _, ns, _ in rows)
    table = [["Name", "Self CPU %", "Self CPU", "Self CUDA", "Self CUDA %", "CUDA Mem", "# of Calls"]]
    table.append(["aten::mm", "9.00%", "1.200ms", f"{total / 1e6:.3f}ms", "100.00%", "1.00 Mb", "3"])
    for name, ns, count in rows:
        table.append([name, "0.00%", "0.000us", f"{ns / 1e6:.3f}ms", f"{ns / total:.2%}", "0 b", str(count)])
    return table


def nvprof(rows, number, _):
    total = sum(ns for _, ns, _ in rows)
    table = [["Type", "Time(%)", "Time", "Calls", "Avg", "Name"]]
    for place, (name, ns, count) in enumerate(rows):
        kind = "" if place else "GPU activities:"
        table.append([kind, f"{ns / total:.2%}", f"{ns / 1e6:.3f}ms", str(count), f"{ns / count:.0f}ns", name])
    return [*table, ["API calls:", "99.00%", "9.0000s", "3", "3.0000s", "cudaMalloc"]]


def ncu_raw(rows, number, _):
    table = [["ID", "Process ID", "Kernel Name", "CC", "gpu__time_duration.sum"], ["", "", "", "", "usecond"]]
    return table + [[str(i), "7", name, "8.6", number(ns / 1e3, 2)] for i, (name, ns, _) in enumerate(rows)]


def ncu_details(rows, number, _):
    table = [["ID", "Process ID", "Kernel Name", "CC", "Metric Name", "Metric Unit", "Metric Value"]]
    for place, (name, ns, _) in enumerate(rows):
        table.append([str(place), "7", name, "8.6", "Elapsed Cycles", "cycle", number(ns, 0)])
        table.append([str(place), "7", name, "8.6", "Duration", "ns", number(ns, 0)])
    return table


def aligned(table):
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.rjust, row, widths)) for row in table]
    return [lines[0], "  ".join("-" * width for width in widths), *lines[1:]]


def collapsed(table):
    return [" ".join(line.split()) for line in aligned(table)]


def barred(table):
    return [f"| {' | '.join(row)} |" for row in table]


def delimited(delimiter, quoting=csv.QUOTE_MINIMAL):
    def write(table):
        csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows(table)
        return text.getvalue().splitlines()

    return write


DELIMITED = [delimited(","), delimited(",", csv.QUOTE_ALL), delimited(";"), delimited("\t")]


def copied(rng, form):
    rows, (mark, separator) = kernels(rng), rng.choice(LOCALES)

    def number(value, decimals):
        return f"{value:,.{decimals}f}".translate({ord(","): separator, ord("."): mark})

    table = form(rows, number, rng)
    write = rng.choice(DELIMITED if form in (ncu_raw, ncu_details) else [*DELIMITED, aligned, collapsed, barred])
    if rng.random() < 0.25:  # as pandas writes it
        table = [[str(place - 1) if place else "", *row] for place, row in enumerate(table)]
    if rng.random() < 0.25 and write in DELIMITED and form is not nvprof:
        order = rng.sample(range(len(table[0])), len(table[0]))
        table = [[row[place] for place in order] for row in table]
    prefix = rng.choice(PREFIXES)
    lines = [prefix.format(rng.randrange(100, 999)) + line for line in write(table)]
    is_ambiguous = write is collapsed and separator.isspace()
    return rows, lines, is_ambiguous


def gives(explanation, rows):
    expected = [(name, pytest.approx(ns / 1e3, rel=1e-6)) for name, ns, _ in rows]
    return [(kernel.name, kernel.gpu_us) for kernel in explanation.kernels] == expected


def is_refused(explanation):
    return explanation.gpu_us is None and bool(explanation.message or explanation.warnings)


FORMS = pytest.mark.parametrize("form", [nsys, pytorch, nvprof, ncu_raw, ncu_details])


@FORMS
def test_a_copied_table_gives_the_same_kernels_and_times(form):
    rng = random.Random(form.__name__)
    for _ in range(100):
        rows, lines, is_ambiguous = copied(rng, form)
        text = rng.choice(["\n", "\r\n", "\n\n"]).join(["Here is my profile:", *lines, "Why is it slow?"])
        explanation = tc.explain(text)
        assert gives(explanation, rows) or (is_ambiguous and is_refused(explanation)), text


@FORMS
def test_a_wrapped_table_gives_the_same_kernels_or_a_refusal(form):
    rng, refusals = random.Random(form.__name__), 0
    for _ in range(100):
        rows, lines, _ = copied(rng, form)
        width = rng.choice([80, 100, 120, 132, 160])
        if rng.random() < 0.5:
            pieces = [line[at : at + width] for line in lines for at in range(0, len(line), width)]
        else:
            pieces = [
                piece
                for line in lines
                for piece in textwrap.wrap(line, width, expand_tabs=False, replace_whitespace=False)
            ]
        explanation = tc.explain("\n".join(pieces))
        refusals += is_refused(explanation)
        assert gives(explanation, rows) or is_refused(explanation), "\n".join(pieces)
    assert refusals > 20


def at_a_random_place(edit):
    def damage(text, rng):
        at = rng.randrange(len(text))
        return edit(text[:at], text[at:])

    return damage


def folded(text, rng):
    return re.sub(rf"(.{{{rng.randrange(60, 240)}}})(?=.)", "\\1\n", text)


def filled(text, rng):
    width = rng.randrange(60, 240)
    return "\n".join(textwrap.fill(line, width) for line in text.splitlines())


# What terminals, editors and chat programs do to any text. None of it knows of tables, or removes a figure.
DAMAGE = {
    "folded": folded,
    "filled": filled,
    "one line broken": at_a_random_place(lambda before, after: f"{before}\n{after}"),
    "two lines joined": at_a_random_place(lambda before, after: before + after.replace("\n", " ", 1)),
    "a log between": at_a_random_place(lambda before, after: before + after.replace("\n", "\nSaving model\n", 1)),
    "indented": lambda text, rng: textwrap.indent(text, rng.choice(["\t", "  ", "> ", "# ", "12:00:01 "])),
    "spaces collapsed": lambda text, _: re.sub(" +", " ", text),
    "stripped": lambda text, _: "\n".join(map(str.strip, text.splitlines())),
    "double-spaced": lambda text, _: text.replace("\n", "\r\r\n"),
}
REAL_TABLES = sorted(path for path in TABLES.parents[1].glob("profiles/n*") if ".json" not in path.name)


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("path", REAL_TABLES, ids=lambda path: path.name)
def test_a_damaged_real_table_gives_the_same_total_or_says_that_it_may_not(path, damage):
    text, rng = gzip.decompress(path.read_bytes()).decode(), random.Random(damage)
    whole = files.read_profile(text.encode())
    for damaged in {DAMAGE[damage](text, rng) for _ in range(6)}:
        try:
            read = files.read_profile(damaged.encode())
        except tc.BadInput:
            continue
        times = [sum(launch.gpu_us for launch in trace.launches) for trace in (read, whole)]
        assert times[0] == pytest.approx(times[1]) or set(read.remarks) - set(whole.remarks)


@pytest.mark.parametrize("path", sorted(TABLES.glob("nsys*")) + sorted(TABLES.glob("nvprof*")), ids=lambda p: p.stem)
def test_both_commands_read_one_profile_alike_in_every_form(path):
    for report in (tc.explain(path), tc.audit(path)):
        assert [kernel.gpu_us for kernel in report.kernels] == pytest.approx([1234500, 45600, 7800, 900])
        assert [finding.id for finding in report.findings] == ["tf32-off", "unaligned-size"]
    assert (report.launches, [row.calls for row in report.rows]) == (340, [200, 100, 10, 30])


def pytorch_table(*rows, total="100.000ms"):
    lines = [f"{name}  {cpu}  {cuda}" for name, cpu, cuda in rows]
    return "\n".join(["Name  Self CPU  Self CUDA", *lines, f"Self CUDA time total: {total}"])


@pytest.mark.parametrize(
    "extra",
    [
        [("nccl:all_reduce", "0.000us", "50.000ms")],
        [("Optimizer.step#AdamW.step", "0.000us", "1.000ms")],
        [("forward", "0.000us", "100.000ms")],
        [("attn", "0.000us", "15.000ms"), ("mlp", "0.000us", "15.000ms")],
        [("FSDP::all_gather_copy_out (layers.1)", "0.000us", "1.000ms")],
        [("loss", "0.000us", "0.500ms"), ("loss", "3.000ms", "0.000us")],
    ],
)
def test_an_annotation_is_not_a_kernel(extra):
    explanation = tc.explain(pytorch_table(*extra, (FAST, "0.000us", "60.000ms"), ("mine", "0.000us", "40.000ms")))
    assert [(kernel.name, kernel.gpu_us) for kernel in explanation.kernels] == [(FAST, 60000), ("mine", 40000)]
    assert "annotations" in explanation.warnings[0]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (pytorch_table((FAST, "0.000us", "90.000ms"), (SGEMM, "0.000us", "90.000ms")), "180% of its own total"),
        (f"Time (%)  Total Time (ns)  Name\n60.0  600  {FAST}\n40.0  4  {SGEMM}", "claims 40%"),
        (f"Total Time (ns),Instances,Avg,Name\n6,1,6,{FAST}\n\n4 1 4 {SGEMM}", "not a whole row"),
        (f"Total Time (ms),Name\n1.234,{FAST}", "thousands or decimals"),
        (f"Time (%)  Total Time  Instances  Name\n100.0  600  1  {FAST}", "what unit"),
        (pytorch_table(("aten::mm", "1.000ms", "100.000ms")), "lists no kernel"),
        ('"Name","Calls","TotalDurationNs"\n"step",1,5', "not from an NVIDIA GPU"),
        ((TABLES.parent / "trtexec_profile.txt").read_text(), "takes 55% of the time"),
    ],
    ids=range(8),
)
def test_a_table_that_cannot_be_trusted_gives_its_cause_and_no_total(text, said):
    explanation = tc.explain(text)
    assert (said in explanation.message.meaning, explanation.gpu_us) == (True, None)
    with pytest.raises(tc.BadInput, match=said):
        tc.audit(text.encode())


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (pytorch_table((FAST, "0.000us", "70.000ms")), "hold 70% of the profile's GPU time"),
        ("\n".join([pytorch_table((FAST, "0.000us", "100.000ms"))] * 2), "2 tables of kernels"),
        ((TABLES / "pt-names-cut.txt").read_text(), "takes 28% of the time. Pass `max_name_column_width"),
        (f"95.8  1,234,500  200  6,172.5  {FAST}", "header is missing"),
        (f"| Kernel | GPU time | Share |\n| {FAST} | 2.03 ms | 35.6% |", "header is missing"),
        (pytorch_table(("step", "0.000us", "60.000ms"), (FAST, "0.000us", "40.000ms")), "may be `record_function`"),
    ],
    ids=range(6),
)
def test_what_is_left_out_is_said(text, said):
    assert said in " ".join(tc.explain(text).warnings)


@pytest.mark.parametrize(("listed", "said"), [("49.000ms", None), ("24.500ms", "hold 24% to 50% of")])
def test_a_total_may_count_the_annotations_too(listed, said):
    table = pytorch_table(("my range", "0.000us", "51.000ms"), (FAST, "0.000us", listed))
    shortfalls = [warning for warning in tc.explain(table).warnings if "not whole" in warning]
    assert [said in warning for warning in shortfalls] == ([True] if said else [])


@pytest.mark.parametrize(
    "total",
    [
        "Total,1000,3,100",
        "TOTAL:,1000,,",
        "Grand Total,1000,3,",
        "**Total**,1000,3,100",
        "Sum,1000,3,",
        "合计,1000,3,100",
    ],
)
@pytest.mark.parametrize("place", [1, 3])
def test_a_total_is_not_a_kernel(total, place):
    lines = ["Name,Total Time (ns),Instances,Time (%)", f"{SGEMM},100,1,10", f"{FAST},900,2,90"]
    lines.insert(place, total)
    audit = tc.audit("\n".join(lines))
    assert (audit.gpu_us, audit.tensor_us, audit.launches, audit.is_whole) == (1, 0.9, 3, True)


def test_a_total_shows_missing_rows_and_a_kernel_may_look_like_one():
    header = "Time (%),Total Time (ns),Instances,Name\n"
    assert "hold 25%" in tc.audit(f"{header}25,250,1,{FAST}\n100,1000,3,Total").warnings[1]
    for name in ("total", "sum", "mine"):
        assert tc.audit(f"{header}50,500,2,{name}\n30,300,1,{FAST}\n20,200,1,{SGEMM}").gpu_us == 1


@pytest.mark.parametrize(
    ("name", "gpu_us"),
    [("total-row.csv", 1000), ("nsys-window-cp1252.txt", 2000), ("pt-table-not-printed.txt", 1288300)],
)
def test_a_table_is_read_as_a_spreadsheet_windows_or_a_notebook_left_it(name, gpu_us):
    assert tc.audit(TABLES.parent / name).gpu_us == tc.explain(TABLES.parent / name).gpu_us == gpu_us


def test_another_encoding_is_named_if_it_spoils_a_number():
    table = f"Time (%);Total Time (ns);Instances;Name\n100;1\xa0000;1;{FAST}"
    assert tc.audit(table).gpu_us == 1
    with pytest.raises(tc.BadInput, match="not UTF-8"):
        tc.audit(table.encode("cp1252"))


def test_a_kernel_whose_name_is_cut_is_not_suspected_of_being_a_range():
    explanation = tc.explain(TABLES / "pt-rank.txt")
    assert (explanation.gpu_us, len(explanation.warnings)) == (1288300, 1)


def test_cut_names_and_unknown_kernels_get_no_green_tick():
    assert audit_words.headline(tc.explain(TABLES / "pt-nccl.txt"))[0] == "good"
    assert audit_words.headline(tc.explain(TABLES / "pt-names-cut.txt"))[0] == "neutral"
    tone, said = audit_words.headline(tc.explain(TABLES.parent / "nsys_llamacpp_kern_sum.csv"))
    assert (tone, "1 is unknown, with 90.0% of the time" in said) == ("neutral", True)


@pytest.mark.parametrize("after", ["", "\nstep 10 loss 2.31 lr 0.001", "```\n* Why is ampere_sgemm used"])
def test_the_table_of_the_nsight_systems_window_is_read_whatever_its_kernels_are_called(after):
    rows = [
        "Time\tTotal Time\tInstances\tName",
        "75.0%\t3.000 ms\t1\tcudaMatMul",
        "25.0%\t1000 μs\t1\tcomputeStatistics",
    ]
    assert [kernel.gpu_us for kernel in tc.explain("\n".join([*rows, after])).kernels] == [3000, 1000]
    assert "hold 75%" in tc.explain("\n".join([*rows[:2], after])).warnings[0]


def test_other_reports_of_nsight_systems_are_not_kernels():
    others = """
 ** CUDA API Summary (cuda_api_sum):
 Time (%)  Total Time (ns)  Num Calls  Name
    100.0              900          3  cuLaunchKernel
 ** NVTX Range Summary (nvtx_sum):
 Time (%)  Total Time (ns)  Instances   Style   Range
    100.0              900          1  PushPop  :attention_kernel
 ** CUDA GPU MemOps Summary (by Time) (cuda_gpu_mem_time_sum):
 Time (%)  Total Time (ns)  Count  Operation
    100.0              900      1  [CUDA memset]
"""
    assert tc.explain(others + (TABLES / "nsys.txt").read_text() + others).gpu_us == pytest.approx(1288800)


@pytest.mark.torch
def test_the_table_that_is_advised_is_read_as_pytorch_itself_prints_it():
    from torch.autograd import DeviceType
    from torch.autograd.profiler_util import EventList, FunctionEvent

    def event(name, us, **more):
        return FunctionEvent(1, name, 0, 0, us, use_device="cuda", stack=[], **more)

    on_gpu = {"device_type": DeviceType.CUDA}
    step = event("train_step", 4000, is_user_annotation=True, **on_gpu)
    events = [
        event("aten::mm", 50),
        step,
        event(NARROW, 3000, **on_gpu),
        event("Memcpy HtoD (Pinned -> Device)", 1000, **on_gpu),
    ]
    profile = EventList(events, use_device="cuda")
    profile._build_tree()
    (advised,) = re.findall(r"`(\.table.*?)`", unusable.operators_only().next_step)
    audit = tc.audit(eval(f"profile.key_averages(){advised}").encode())
    assert ([(kernel.name, kernel.gpu_us) for kernel in audit.kernels], audit.copy_us) == ([(NARROW, 3000)], 1000)
