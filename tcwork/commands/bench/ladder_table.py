"""The ladder against cuBLAS, as the table in docs/performance.md."""

from __future__ import annotations

from tcwork.kinds.gemm.experiment import BEST, OUR_RUNGS
from tcwork.kinds.gemm.race import RACES
from tcwork.sources.choice import Source
from tcwork.ui import words
from tcwork.ui.progress import progress_line


def ladder_table(source: Source) -> str:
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
        pairs = (times[rung] for times in readings.values())
        rows.append([f"`{rung}`{families.get(rung, '')}", *(f"{p[1] / p[0]:.1%}" if p else "refused" for p in pairs)])
    rates = []
    for (m, n, k), times in readings.items():
        baselines = sorted(pair[1] for pair in times.values() if pair)
        rates.append(f"{2 * m * n * k / baselines[len(baselines) // 2] / 1e6:.0f}" if baselines else "refused")
    rows.append(["cuBLAS, TFLOP/s", *rates])
    return "\n".join([*(f"| {' | '.join(row)} |" for row in rows), words.warning(*probed.values())]).strip()
