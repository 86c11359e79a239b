"""Forward 2-D convolutions, through cuDNN's legacy API or through PyTorch."""

from tcwork.kinds.conv import experiment, layout_rules, operators, setting_rules, shape_rules
from tcwork.kinds.conv.experiment import Conv, conv_program, legacy_buffers
from tcwork.kinds.conv.observation import ConvObservation
from tcwork.kinds.kind import Kind

__all__ = ["KIND", "layout_rules", "setting_rules", "shape_rules"]  # importing enters their rules

KIND = Kind(
    experiment=Conv,
    observation=ConvObservation,
    presets=experiment.PRESETS,
    real_layers=experiment.REAL_LAYERS,
    around_layers=experiment.around_layers,
    main_menus=("layout", "dtype", "math", "tf32"),
    small_run=Conv(n=2, h=14, w=14),
    more_to_record=experiment.forum_cases,
    program=lambda conv: conv_program(conv) if conv.api == "torch" else None,
    library_call=lambda conv: "PyTorch's `conv2d`" if conv.api == "torch" else "`cudnnConvolutionForward`",
    buffers=legacy_buffers,
    operators=operators.READER,
)
