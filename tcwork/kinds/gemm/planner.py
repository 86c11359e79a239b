"""Chooses the tile and the cluster of any-shape.cu for a shape. The standalone program holds a copy of this."""

from collections.abc import Container, Iterator
from itertools import product
from math import ceil
from typing import NamedTuple

TILES = [*product([64, 128], range(16, 257, 16)), *product([192], range(64, 161, 16))]  # wider ones would spill
SHARING = [(1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4), (4, 2), (2, 4)]
CLUSTER_SIZES = (1, 2, 3, 4, 6, 8)


class Plan(NamedTuple):
    bm: int  # the rows and columns of a block's tile
    bn: int
    down: int = 1  # blocks of a cluster that share their loads of B
    across: int = 1  # that share their loads of A
    splits: int = 1  # that divide K
    swapped: bool = False  # whether A and B change places: a tile's rows come in 64s, but its columns in 16s

    @property
    def blocks(self) -> int:
        return self.down * self.across * self.splits

    @property
    def stages(self) -> int:
        """How many fit in shared memory, as any-shape.cu counts them."""
        buffers = 256 * self.bm if self.splits == 1 else 0
        return min((226 * 1024 - buffers) // (128 * (self.bm + self.bn)), 16)

    def seen(self, m: int, n: int) -> tuple[int, int]:
        """M and N, as the kernel sees them."""
        return (n, m) if self.swapped else (m, n)

    def tiles(self, m: int, n: int) -> tuple[int, int]:
        """The rows and columns of the clusters' tiles."""
        m, n = self.seen(m, n)
        return ceil(m / (self.down * self.bm)), ceil(n / (self.across * self.bn))

    def rounds(self, m: int, n: int, at_once: dict[int, int]) -> int:
        rows, columns = self.tiles(m, n)
        return ceil(rows * columns / at_once[self.blocks])


def estimated_cycles(plan: Plan, m: int, n: int, k: int, at_once: dict[int, int]) -> float:
    """An estimate that serves only to rank plans. Its constants are fitted on an H100, with L2 cleared."""
    (rows, columns), rounds = plan.tiles(m, n), plan.rounds(m, n, at_once)
    a_rows, b_rows = map(min, (plan.bm, plan.bn), plan.seen(m, n))  # of 128 bytes, which a block takes in each step
    steps = ceil(ceil(k / 64) / plan.splits)

    # In a cycle, an SM does 2,048 multiply-adds, and takes in over half a row. The stages hide a load's latency.
    step = max(plan.bm * plan.bn * 64 / 2048, 1.65 * (a_rows + b_rows), 2300 / (plan.stages - 1))
    busiest_sm = rounds * steps * step

    # L2 serves 45 rows in a cycle, or 30 if they straddle sectors of 32 bytes too. A shared row counts once.
    loaded_rows = a_rows / plan.across + b_rows / plan.down
    if plan.blocks == 1 and k % 64 == 0:  # measured: blocks with nearby numbers pay little for the same whole lines
        loaded_rows -= 0.65 * (b_rows * (rows > 1) + a_rows * (columns > 1 and rows <= 8))
    l2 = rows * columns * plan.blocks * steps * loaded_rows / (30 if k % 16 else 45)

    dram = 2 * (m + n) * k / 1800  # bytes in a cycle
    # The three overlap, but not perfectly: the longest counts in full, and the others a little.
    main_loop: float = (busiest_sm**3 + l2**3 + dram**3) ** (1 / 3)
    sums = plan.bm * b_rows if plan.swapped else a_rows * plan.bn
    storing = rounds * sums / 3.3 + (330 if plan.splits > 1 else 0)
    return main_loop + storing + 60 * (plan.blocks - 1)  # a cluster's blocks must meet first


def possible_plans(m: int, n: int, k: int, at_once: dict[int, int], ideas: Container[str]) -> Iterator[Plan]:
    """The plans that a rung with these ideas can run, less those that leave a block with nothing to do."""
    sharings = SHARING if "paired" in ideas else [(1, 1)]
    splittings = list(product(CLUSTER_SIZES, [False, True])) if "split" in ideas else [(1, False)]
    for tile, sharing, splitting in product(TILES, sharings, splittings):
        plan = Plan(*tile, *sharing, *splitting)
        if not at_once.get(plan.blocks):
            continue
        rows, columns = plan.seen(m, n)
        has_whole_swizzles = plan.bn % (8 * plan.down) == 0  # each block loads whole groups of 8 rows
        can_store = plan.bn >= 64 or plan.splits > 1 or plan.swapped
        can_persist = plan.splits == 1 and plan.blocks <= 4  # larger clusters would keep many SMs idle
        # A shared tile is loaded whole, and the TMA is slow to fill the rows past an edge with zeros.
        rows_needed = max(plan.bm - (64 if plan.across == 1 else 9), plan.bm * (plan.down - 1))
        columns_needed = max(
            0 if plan.down == 1 else plan.bn - min(9, plan.bn // plan.down), plan.bn * (plan.across - 1)
        )
        has_work = rows > rows_needed and columns > columns_needed and k > 64 * (plan.splits - 1)
        if has_whole_swizzles and can_store and has_work and (can_persist or plan.rounds(m, n, at_once) == 1):
            yield plan


def best_plan(m: int, n: int, k: int, at_once: dict[int, int], ideas: Container[str]) -> Plan:
    """The plan with the fewest cycles. `at_once` says how many clusters of each size the GPU holds."""
    if "tiles" not in ideas:
        return Plan(128, 256)
    return min(possible_plans(m, n, k, at_once, ideas), key=lambda plan: estimated_cycles(plan, m, n, k, at_once))
