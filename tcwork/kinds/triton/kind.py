"""What the Triton kernel gives the rest of tcwork."""

from tcwork.kinds.kind import Kind, OwnCode
from tcwork.kinds.triton import failure_modes, presets
from tcwork.kinds.triton.experiment import Triton
from tcwork.kinds.triton.observation import TritonObservation
from tcwork.kinds.triton.program import triton_program

KIND = Kind(
    experiment=Triton,
    observation=TritonObservation,
    failure_modes=[failure_modes],
    presets=presets.PRESETS,
    main_menus=("dtype", "b_layout"),
    small_run=presets.SMALL,
    more_to_record=lambda: [presets.SMALL, presets.WIDE],
    program=triton_program,
    # With the launch, since its constants decide whether a kernel of this one name has matrix instructions.
    own_code=lambda triton: OwnCode(triton_program(triton).setup, is_cuda=False),
    compiles_at_run_time=True,
)
