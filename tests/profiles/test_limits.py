"""Reading takes time in proportion to the input, and input past a limit is refused."""

import cProfile
import gc
import gzip
import tracemalloc

import pytest

import tcwork as tc
from tcwork.profiles import chrome_trace, columns, files, trace
from tests.support.large_inputs import FILLERS, SHAPES, STARTS, TABLE, nested, seconds_to_read


def calls_to_read(text):
    """Counts the function calls, which a busy machine does not change."""
    seconds_to_read(text)  # which fills the caches
    gc.disable()  # a collection would run the finalizers of earlier tests' objects
    try:
        with cProfile.Profile() as profile:
            seconds_to_read(text)
    finally:
        gc.enable()
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("shape", SHAPES)
def test_ten_times_the_input_takes_no_more_work_for_each_item(shape):
    texts = [SHAPES[shape](size) for size in (4, 8, 80)]
    assert tc.explain(texts[-1]).kernels
    least, small, large = map(calls_to_read, texts)
    assert (large - small) / 72 < 1.1 * (small - least) / 4


@pytest.mark.parametrize("start", STARTS, ids=range(len(STARTS)))
def test_a_long_line_takes_no_time_to_speak_of(start):
    """Each takes about 0.02 s. A pattern that is quadratic in a line takes several seconds."""
    for filler in FILLERS[1:]:
        assert seconds_to_read(start + filler * (20_000 // len(filler)) + "x") < 1, filler


@pytest.mark.parametrize(
    ("module", "limit", "shape", "said"),
    [
        (files, "MOST_LINES", "nsys launches", "lines"),
        (columns, "MOST_COLUMNS", "ncu columns", "columns"),
        (chrome_trace, "MOST_EVENTS", "launches", "events"),
        (chrome_trace, "MOST_LAUNCHES", "launches", "kernel launches"),
        (trace, "MOST_KERNELS", "nsys rows", "different kernels"),
        (trace, "MOST_KERNELS", "names", "different kernels"),
        (trace, "MOST_KERNELS", "sizes", "different kernels or shapes"),
        (trace, "LONGEST_NAME", "nsys rows", "characters in a kernel's name"),
        (trace, "MOST_NAME_TEXT", "nsys rows", "characters in its different"),
    ],
)
@pytest.mark.parametrize("read", [tc.audit, tc.explain])
def test_input_past_a_limit_is_refused(monkeypatch, read, module, limit, shape, said):
    monkeypatch.setattr(module, limit, 30)
    with pytest.raises(tc.BadInput, match="no table" if (read, shape) == (tc.audit, "names") else f"over 30 {said}"):
        read(SHAPES[shape](40))


def test_a_table_may_be_longer_than_other_text_but_none_of_its_lines(monkeypatch):
    monkeypatch.setattr(files, "LARGEST_TEXT", 100)
    assert tc.audit(TABLE + "\n" * 200).launches == 1
    with pytest.raises(tc.BadInput, match="characters in one line"):
        tc.audit(TABLE + "a" * 200)


def test_repeated_calls_count_as_one_kernel(monkeypatch):
    monkeypatch.setattr(trace, "MOST_KERNELS", 2)
    assert tc.audit(SHAPES["launches"](40)).launches == 80


def test_nesting_has_a_limit():
    assert tc.audit(nested(chrome_trace.DEEPEST_NESTING)).launches == 1
    with pytest.raises(tc.BadInput, match="operators inside one another"):
        tc.audit(nested(chrome_trace.DEEPEST_NESTING + 1))


@pytest.mark.parametrize(
    ("start", "filler", "end", "said"),
    [(TABLE, "\n", "", "lines, the limit"), (TABLE, "\r", "", "lines, the limit"), ("[", "[],", "[]]", "not events")],
)
def test_a_small_gzip_of_nothing_is_refused_before_it_is_split(start, filler, end, said):
    content = gzip.compress((start + filler * (10**7 // len(filler)) + end).encode())
    tracemalloc.start()
    with pytest.raises(tc.BadInput, match=said):
        tc.audit(content)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 50 * 10**6
