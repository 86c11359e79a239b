"""Times the likely plans of any-shape.cu at many shapes, which is what the planner's constants are fitted to.

python -m scripts.time_plans measure FILE   needs a Hopper GPU
python -m scripts.time_plans judge FILE     says how the planner's choices compare with the fastest plan and cuBLAS
"""

import json
import random
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import torch

from tcwork.cuda.activity import capture_if_possible
from tcwork.cuda.device import l2_clearer
from tcwork.cuda.job import run_as_file
from tcwork.cuda.timer import KernelTimes, Work
from tcwork.kinds.gemm.experiment import BENCH_SHAPES, Gemm, ideas_of
from tcwork.kinds.gemm.planner import Plan, estimated_cycles, possible_plans
from tcwork.kinds.gemm.program import gemm_program
from tcwork.kinds.gemm.races import Shape, layer_shapes, random_shapes

IDEAS = ideas_of("split")
_BEST, _MOST, _ROUNDS = 20, 50, 3


def shapes() -> list[Shape]:
    """Random shapes, and ones like a model's layers. The benchmark's own layers are left out."""
    chance = random.Random(1)

    def like_a_layer() -> Shape:
        n, k = (128 * round(2 ** chance.uniform(2, 7)) for _ in "nk")
        return 2 ** chance.choice([0, 4, 6, 7, 8, 8, 9, 9, 10, 10, 11, 11, 12, 13]), n, k

    drawn = [*random_shapes(1, 500), *(like_a_layer() for _ in range(400)), *BENCH_SHAPES, (256, 4096, 4096)]
    held_out = set(layer_shapes())
    return [shape for shape in dict.fromkeys(drawn) if shape not in held_out]


def likely_plans(shape: Shape, at_once: dict[int, int]) -> list[Plan]:
    """Those that the planner ranks first, and the first of each other kind of cluster, in case it is wrong."""
    ranked = sorted(possible_plans(*shape, at_once, IDEAS), key=lambda plan: estimated_cycles(plan, *shape, at_once))
    leaders: dict[object, Plan] = {}
    for plan in ranked:
        leaders.setdefault(plan[2:], plan)
    return list(dict.fromkeys([*ranked[:_BEST], *leaders.values()]))[:_MOST]


def measure(program: dict[str, Any], path: Path) -> None:
    at_once, clear, capture = program["at_once"], l2_clearer(), capture_if_possible()
    plans = {shape: likely_plans(shape, at_once) for shape in shapes()}
    kernels = {(plan, plan.rounds(*shape[:2], at_once) == 1) for shape in plans for plan in plans[shape]}
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda kernel: program["compiled"](kernel[0], IDEAS, kernel[1]), kernels))
    with path.open("w") as file:
        for (m, n, k), likely in plans.items():
            a, b, c = (torch.randn(size, dtype=torch.half, device="cuda") for size in ((m, k), (n, k), (m, n)))
            calls = []
            for plan in likely:
                _, kernel, grid, arguments = program["launch_of"](plan, IDEAS, a, b, c)
                calls.append(partial(kernel, grid, (2 * plan.bm + 32,), arguments, shared_mem=program["shared_bytes"]))
            *times, cublas = times_in_turn([*calls, partial(torch.mm, a, b.T)], clear, capture)
            timed = [[*plan, us] for plan, us in zip(likely, times, strict=True)]
            row = {"shape": (m, n, k), "at_once": at_once, "cublas": cublas, "plans": timed}
            print(json.dumps(row), file=file, flush=True)


def times_in_turn(calls: Sequence[Work], clear: Work, capture: Callable[[Work], KernelTimes]) -> list[float]:
    """The median time of each call. The order is shuffled, since the GPU's clock drops as it works."""
    order = [number for _ in range(_ROUNDS) for number in random.sample(range(len(calls)), len(calls))]
    launches = capture(lambda: [(clear(), calls[number]()) for number in order])
    totals: list[float] = []
    for name, us in launches:
        totals.append(0 if name == launches[0][0] else totals.pop() + us)
    timed = list(zip(order, totals, strict=True))
    return [round(median(us for each, us in timed if each == number), 3) for number in range(len(calls))]


def judge(path: Path) -> None:
    chosen, fastest = [], []
    for row in map(json.loads, path.read_text().splitlines()):
        at_once = {int(size): count for size, count in row["at_once"].items()}
        times = {Plan(*plan): us for *plan, us in row["plans"]}
        m, n, k = row["shape"]
        choice = min(times, key=partial(estimated_cycles, m=m, n=n, k=k, at_once=at_once))
        chosen.append(row["cublas"] / times[choice])
        fastest.append(row["cublas"] / min(times.values()))
    for title, shares in (("The planner's choice", chosen), ("The fastest plan", fastest)):
        print(f"{title}: {geometric_mean(shares):.1%} of cuBLAS at {len(shares)} shapes, lowest {min(shares):.0%}")


if __name__ == "__main__":
    if sys.argv[1] == "measure":
        measure(run_as_file(gemm_program(Gemm(rung="split")).opening, "<program>"), Path(sys.argv[2]))
    judge(Path(sys.argv[2]))
