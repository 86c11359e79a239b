"""Matmuls through PyTorch."""

from tcwork.kinds.kind import Kind
from tcwork.kinds.matmul import dtype_rules, experiment, operators, precision_rules, scaling_rules, shape_rules
from tcwork.kinds.matmul.experiment import Matmul
from tcwork.kinds.matmul.observation import MatmulObservation
from tcwork.kinds.matmul.program import library_call, matmul_program, own_code

__all__ = ["KIND", "dtype_rules", "precision_rules", "scaling_rules", "shape_rules"]  # importing enters their rules

KIND = Kind(
    experiment=Matmul,
    observation=MatmulObservation,
    presets=experiment.PRESETS,
    real_layers=experiment.REAL_LAYERS,
    around_layers=experiment.around_layers,
    main_menus=("dtype", "autocast", "tf32"),
    small_run=Matmul(m=512, n=384, k=256),
    more_to_record=experiment.more_to_record,
    program=matmul_program,
    library_call=library_call,
    own_code=own_code,
    free_sizes=experiment.free_sizes,
    operators=operators.READER,
    uses_torch_compile=lambda matmul: matmul._is_fused,
)
