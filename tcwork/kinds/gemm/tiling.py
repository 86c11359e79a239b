"""Chooses the tile of the rung `tiles`. The standalone program includes this function's source."""

TILES = ((128, 256), (128, 192), (128, 128), (64, 128), (64, 64))  # as in rungs/tiles.cu; the first wins a tie


def cycles_for_each_step(tile: tuple[int, int], m: int, n: int, multiprocessors: int) -> int:
    """An estimate for the busiest SM, and a step of 64 along K. Smaller tiles spread better, but reuse less."""
    bm, bn = tile
    tiles = -(-m // bm) * -(-n // bn)
    rounds = -(-tiles // multiprocessors)
    math_cycles = bm * bn * 64 // 2048  # an SM does 2,048 multiply-adds in a cycle
    load_cycles = (bm + bn) * 64 * 2 // 48  # and keeps up with 128 x 256 tiles, which takes 48 bytes in a cycle
    return rounds * max(math_cycles, load_cycles)
