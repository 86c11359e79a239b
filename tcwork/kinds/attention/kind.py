"""What attention gives the rest of tcwork."""

from tcwork.kinds.attention import failure_modes, operators, presets, written_out
from tcwork.kinds.attention.experiment import Attention
from tcwork.kinds.attention.program import attention_program
from tcwork.kinds.kind import Kind

KIND = Kind(
    experiment=Attention,
    observation=failure_modes.AttentionObservation,
    failure_modes=[failure_modes, written_out],
    presets=presets.PRESETS,
    real_layers=presets.REAL_LAYERS,
    main_menus=("path", "dtype", "mask"),
    small_run=Attention(batch=1, seq=128),
    more_to_record=presets.forum_cases,
    program=attention_program,
    operators=operators.READER,
    compiles_at_run_time=True,
)
