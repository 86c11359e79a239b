"""The failure modes. Importing a module enters its rules in the catalogue."""

from tcwork.diagnosis.modes import conv, dtypes, gemm, graph, machine, matmul, numerics, wmma

__all__ = ["conv", "dtypes", "gemm", "graph", "machine", "matmul", "numerics", "wmma"]
