"""The ladder against cuBLAS, as the tables in docs/performance.md."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from statistics import geometric_mean

from tcwork.kinds.gemm.experiment import BEST, OUR_RUNGS
from tcwork.kinds.gemm.races import RACES, RACES_OF_BEST
from tcwork.model.errors import TcworkError
from tcwork.model.probe import ProbeResult
from tcwork.sources.choice import current_source
from tcwork.sources.live import Live
from tcwork.sources.recording import Replay
from tcwork.ui import words
from tcwork.ui.progress import progress_line


def ladder() -> Iterator[str]:
    source = current_source()
    yield f"The ladder, {'live' if source.name == 'live' else 'as recorded'} on {source.device().name}"
    try:
        yield ladder_table(source)
        yield f"\n`rung=best` at shapes that it was not tuned on\n{other_shapes_table(source)}"
    except TcworkError as error:  # a recording may be older than the ladder
        yield f"not measured: {error}"


def ladder_table(source: Live | Replay) -> str:
    """Each rung's speed as a share of cuBLAS's beside it; the last row is cuBLAS's own median rate."""
    probed = {}
    for shape, probe in RACES.items():
        with progress_line("Timing the ladder at {}×{}×{}".format(*shape)) as progress:
            probed[shape] = source.probe(probe, progress)
    readings = {shape: reading.values for shape, reading in probed.items()}
    titles = [f"{m}³" if m == n == k else f"{m}×{n}×{k}" for m, n, k in readings]
    families = {rung: f" (`{family}`)" for family, rung in BEST.items()}
    rows = [["Rung", *titles], ["---"] + ["--:"] * len(titles)]
    for rung in OUR_RUNGS:
        if not all(rung in times for times in readings.values()):
            continue  # the recording is older than this rung
        pairs = (times[rung] for times in readings.values())
        rows.append([f"`{rung}`{families.get(rung, '')}", *(f"{p[1] / p[0]:.1%}" if p else "refused" for p in pairs)])
    rates = []
    for (m, n, k), times in readings.items():
        baselines = sorted(pair[1] for pair in times.values() if pair)
        rates.append(f"{2 * m * n * k / baselines[len(baselines) // 2] / 1e6:.0f}" if baselines else "refused")
    rows.append(["cuBLAS, TFLOP/s", *rates])
    return _markdown(rows, *probed.values())


def other_shapes_table(source: Live | Replay) -> str:
    """The best rung's speed as a share of cuBLAS's, at shapes that it was not tuned on."""
    rows = [
        ["Shapes", "Geometric mean", "Below 90%", "Below 80%", "Lowest", "Highest"],
        ["---", *["--:"] * 3, *["---"] * 2],
    ]
    readings = []
    for title, probe in RACES_OF_BEST.items():
        with progress_line(f"Timing the best rung at {title}") as progress:
            readings.append(source.probe(probe, progress))
        shares = {shape.replace("x", "×"): pair[1] / pair[0] for shape, pair in readings[-1].values.items() if pair}
        extremes = (pick(shares, key=shares.__getitem__) for pick in (min, max))
        rows.append(
            [
                f"{len(shares)} {title}",
                f"{geometric_mean(shares.values()):.1%}",
                *(str(sum(share < bound for share in shares.values())) for bound in (0.9, 0.8)),
                *(f"{shares[shape]:.0%}, at {shape}" for shape in extremes),
            ]
        )
    return _markdown(rows, *readings)


def markdown_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _markdown(rows: list[list[str]], *readings: ProbeResult) -> str:
    return "\n".join([*map(markdown_row, rows), words.warning(*readings)]).strip()
