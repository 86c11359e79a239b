"""Where each element of an image tensor lives."""

from __future__ import annotations

import itertools

Index = tuple[int, int, int, int]  # n, c, h, w


def memory_order(shape: Index, layout: str, width: int = 4) -> list[Index]:
    """Every element's index, from the first address to the last. `width` channels make one vector."""
    together = {"NCHW": 1, "NHWC": shape[1], "NCHW_VECT_C": width}[layout]
    indices = [(n, c, h, w) for n, c, h, w in itertools.product(*map(range, shape))]
    return sorted(indices, key=lambda at: (at[0], at[1] // together, at[2], at[3], at[1]))
