"""Experiments: descriptions of GPU operations. Nothing here imports a GPU library."""

from collections.abc import Mapping

from tcwork.errors import BadInput
from tcwork.experiments.attention import Attention
from tcwork.experiments.base import Experiment
from tcwork.experiments.conv import Conv
from tcwork.experiments.fields import suggestion
from tcwork.experiments.gemm import Gemm
from tcwork.experiments.graph_matmul import GraphMatmul
from tcwork.experiments.matmul import Matmul
from tcwork.experiments.own_kernel import OwnKernel
from tcwork.experiments.vocabulary import canonical
from tcwork.experiments.wmma import Wmma

__all__ = [
    "KINDS",
    "Attention",
    "Conv",
    "Experiment",
    "Gemm",
    "GraphMatmul",
    "Matmul",
    "OwnKernel",
    "Wmma",
    "from_dict",
    "kind_named",
]

KINDS: dict[str, type[Experiment]] = {kind.kind: kind for kind in (Conv, Matmul, GraphMatmul, Attention, Wmma, Gemm)}


def kind_named(typed: object) -> type[Experiment]:
    name = canonical(typed, dict.fromkeys(KINDS, ""))
    if name is None:
        raise BadInput(f"The kind must be one of {', '.join(KINDS)}; got {typed!r}.{suggestion(typed, KINDS)}")
    return KINDS[name]


def from_dict(data: Mapping[str, object]) -> Experiment:
    """The inverse of `Experiment.to_dict`."""
    fields = dict(data)
    kind = fields.pop("kind", None)
    return (OwnKernel if kind == OwnKernel.kind else kind_named(kind)).from_fields(fields)
