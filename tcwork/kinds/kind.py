"""What a kind of experiment gives the rest of tcwork."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, Generic, Literal, NamedTuple

from tcwork.cuda.program import Buffer, Program
from tcwork.diagnosis.observation import Observation
from tcwork.kinds.operators import OperatorReader
from tcwork.model.dtypes import DTYPES
from tcwork.model.errors import BadInput
from tcwork.model.experiment import E, Experiment
from tcwork.model.probe import Probe

if TYPE_CHECKING:
    from tcwork.cuda.job import Job, Journal

MOST_BLOCKS = 65535  # CUDA's limit on a grid's y dimension


class SingleMatmul(Experiment):
    """An experiment that multiplies one m × k matrix by one k × n matrix. Each kind declares the three fields."""

    shape_fields: ClassVar[tuple[str, ...]] = ("m", "n", "k")
    m: int
    n: int
    k: int

    @property
    def operations(self) -> int:
        return 2 * self.m * self.n * self.k

    @property
    def least_bytes(self) -> int:
        return DTYPES[self.math_dtype].bytes_for(self.m * self.k + self.k * self.n + self.m * self.n)

    def _require_32_bit_indices(self, m: int, n: int, k: int) -> None:
        """Rejects padded sizes that our own kernels cannot take, since they index each matrix with an int."""
        if max(m * k, n * k, m * n) >= 2**31:
            raise BadInput(f"Each matrix must have under 2³¹ elements; got m={self.m}, n={self.n}, k={self.k}.")


@dataclass(frozen=True)
class Preset:
    """A starting point in a playground. `tc.PRESETS` lists them all.

    Attributes:
        title: Its name in the playground's menu.
        experiment: Its settings.
        on_hopper: The outcome expected on an H100 or H200: "tensor-cores", "cuda-cores" or "refused".
    """

    title: str
    experiment: Experiment
    on_hopper: Literal["tensor-cores", "cuda-cores", "refused"]


class OwnCode(NamedTuple):
    """Source that we or the learner wrote. Nothing else is disassembled: NVIDIA's licences forbid it."""

    source: str
    arch: str | None = None  # where it is not compiled for the GPU's own
    is_cuda: bool = True  # otherwise NVRTC cannot compile it, and its runner reads the SASS
    kernel: str | None = None  # the one that runs, where the source may define others
    needs_macros: bool = False  # whether only its program can compile it, so that its runner reads the SASS


@dataclass(frozen=True, kw_only=True)
class Kind(Generic[E]):
    experiment: type[E]
    observation: type[Observation]
    presets: Sequence[Preset] = ()
    real_layers: Mapping[str, E] = field(default_factory=dict)  # of well-known models, by their title in a menu
    main_menus: Sequence[str] = ()  # recorded in every combination, at every shape that a playground offers
    small_run: E | None = None  # what `tcwork doctor` tries
    more_to_record: Callable[[], Iterable[E]] = tuple  # beyond the presets and the moves of their controls
    around_layers: Callable[[], Iterable[E]] = tuple  # at other sizes; only a full recording has them
    probes: Sequence[Probe] = ()  # to record too
    program: Callable[[E], Program | None] = lambda _: None  # None: the measurement lists cuDNN's C calls
    library_call: Callable[[E], str] = lambda _: ""  # that its rules are about; empty for a kernel of our own
    free_sizes: Callable[[E], Sequence[str]] = lambda _: ()  # whose alignment does not matter
    buffers: Callable[[E], Iterable[Buffer]] = lambda _: ()  # that those calls read and write
    own_code: Callable[[E], OwnCode | None] = lambda _: None  # None: a library brings the kernels
    operators: OperatorReader | None = None  # for audits
    is_profiled: bool = False  # whether a run also reads the counters that explain its speed
    compiles_at_run_time: bool = False  # whether its kernels are compiled for each choice, and cached on disk
    uses_torch_compile: Callable[[E], bool] = lambda _: False
    can_crash: bool = False  # whether a choice of its controls can kill the CUDA context

    @property
    def name(self) -> str:
        return self.experiment.kind

    def prepare(self, experiment: E, journal: Journal) -> Job:
        """Calls `prepare` in the kind's module `run`. That imports torch, so only the worker gets here."""
        folder = self.experiment.__module__.rpartition(".")[0]
        job: Job = importlib.import_module(f"{folder}.run").prepare(experiment, journal)
        return job
