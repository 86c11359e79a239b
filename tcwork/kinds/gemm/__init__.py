"""The ladder: our own GEMM kernels, from CUDA cores to cuBLAS's speed."""

from tcwork.kinds.gemm import experiment, rules
from tcwork.kinds.gemm.experiment import Gemm, rung_code
from tcwork.kinds.gemm.program import gemm_program
from tcwork.kinds.gemm.races import RACES, RACES_OF_BEST
from tcwork.kinds.kind import Kind

KIND = Kind(
    experiment=Gemm,
    observation=rules.GemmObservation,
    presets=experiment.PRESETS,
    main_menus=("rung",),
    small_run=Gemm(rung="padded", m=256, n=384, k=128),
    more_to_record=experiment.benchmark_runs,
    probes=[*RACES.values(), *RACES_OF_BEST.values()],
    program=gemm_program,
    own_code=rung_code,
    is_profiled=True,
)
