"""Chooses the tile of the last rungs. The standalone program includes the estimate's source."""

TILES = ((128, 256), (128, 192), (64, 192), (128, 128), (64, 128), (64, 64))  # as in the rungs; the first wins a tie
LINE = 64  # fp16 elements in the 128 bytes that the TMA fetches at once


def cycles_for_each_step(tile: tuple[int, int], m: int, n: int, multiprocessors: int, blocks: int = 1) -> int:
    """An estimate for the busiest SM, and a step of 64 along K. Smaller tiles spread better, but reuse less."""
    bm, bn = tile
    tiles = -(-m // (blocks * bm)) * blocks * -(-n // bn)  # the blocks of a cluster lie one above the other
    rounds = -(-tiles // multiprocessors)
    math_cycles = bm * bn * 64 // 2048  # an SM does 2,048 multiply-adds in a cycle
    load_cycles = (bm + bn) * 64 * 2 // 48  # and keeps up with 128 x 256 tiles, which takes 48 bytes in a cycle
    return rounds * max(math_cycles, load_cycles)


def chosen_tile(m: int, n: int, multiprocessors: int) -> tuple[int, int]:
    return min(TILES, key=lambda tile: cycles_for_each_step(tile, m, n, multiprocessors))


def is_slowed_by_zeros(m: int, n: int, k: int, multiprocessors: int) -> bool:
    """Whether the rows past the edges, which the TMA fills with zeros, take longer than the rest. Fitted on an H200."""
    bm, bn = tile = chosen_tile(m, n, multiprocessors)
    zero_rows = -m % bm * -(-n // bn) + -n % bn * -(-m // bm)
    return bm == 64 and k >= 1024 and zero_rows >= 3 * cycles_for_each_step(tile, m, n, multiprocessors)
