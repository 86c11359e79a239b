"""What the ladder gives the rest of tcwork."""

from tcwork.kinds.gemm import failure_modes, presets
from tcwork.kinds.gemm.experiment import Gemm
from tcwork.kinds.gemm.kernel import rung_code
from tcwork.kinds.gemm.program import gemm_program
from tcwork.kinds.gemm.race import RACE_AT_OTHER_SHAPES, RACES
from tcwork.kinds.kind import Kind

KIND = Kind(
    experiment=Gemm,
    observation=failure_modes.GemmObservation,
    failure_modes=[failure_modes],
    presets=presets.PRESETS,
    main_menus=("rung",),
    small_run=Gemm(rung="padded", m=256, n=384, k=128),
    more_to_record=presets.benchmark_runs,
    probes=[*RACES.values(), RACE_AT_OTHER_SHAPES],
    program=gemm_program,
    own_code=rung_code,
    is_profiled=True,
)
