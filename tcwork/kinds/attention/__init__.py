"""Attention: as cuDNN graph matmuls, as cuDNN's SDPA node, or through PyTorch."""

from tcwork.kinds.attention import experiment, operators, rules
from tcwork.kinds.attention.experiment import Attention, attention_program
from tcwork.kinds.kind import Kind

_CALLS = {"torch": "PyTorch's `scaled_dot_product_attention`", "sdpa": "cuDNN's SDPA node"}

KIND = Kind(
    experiment=Attention,
    observation=rules.AttentionObservation,
    presets=experiment.PRESETS,
    real_layers=experiment.REAL_LAYERS,
    around_layers=experiment.around_layers,
    main_menus=("path", "dtype", "mask"),
    small_run=Attention(batch=1, seq=128),
    more_to_record=experiment.forum_cases,
    program=attention_program,
    library_call=lambda attention: _CALLS.get(attention.path, "matmuls in cuDNN's graph API"),
    free_sizes=lambda attention: ("seq",) if attention.has_softmax and attention.mask != "tensor" else (),
    operators=operators.READER,
    compiles_at_run_time=True,
)
