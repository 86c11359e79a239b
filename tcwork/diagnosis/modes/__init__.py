"""The failure modes. Importing a module enters its rules in the catalogue."""

from tcwork.diagnosis.modes import conv, dtypes, graph, machine, matmul, numerics, wmma

__all__ = ["conv", "dtypes", "graph", "machine", "matmul", "numerics", "wmma"]
