"""What matmuls give the rest of tcwork."""

from tcwork.kinds.kind import Kind
from tcwork.kinds.matmul import dtype_modes, experts, operators, precision_modes, presets, scaling, shape_modes
from tcwork.kinds.matmul.experiment import Matmul
from tcwork.kinds.matmul.observation import MatmulObservation
from tcwork.kinds.matmul.program import matmul_program

KIND = Kind(
    experiment=Matmul,
    observation=MatmulObservation,
    failure_modes=[dtype_modes, shape_modes, precision_modes, experts, scaling],
    presets=presets.PRESETS,
    real_layers=presets.REAL_LAYERS,
    main_menus=("dtype", "autocast", "tf32"),
    small_run=Matmul(m=512, n=384, k=256),
    more_to_record=presets.forum_cases,
    program=matmul_program,
    operators=operators.READER,
    uses_torch_compile=lambda matmul: matmul._is_fused,
)
