"""What WMMA gives the rest of tcwork."""

from tcwork.kinds.kind import Kind, OwnCode
from tcwork.kinds.wmma import failure_modes, presets
from tcwork.kinds.wmma.experiment import Wmma
from tcwork.kinds.wmma.kernel import wmma_source
from tcwork.kinds.wmma.program import wmma_program

KIND = Kind(
    experiment=Wmma,
    observation=failure_modes.WmmaObservation,
    failure_modes=[failure_modes],
    presets=presets.PRESETS,
    main_menus=("dtype", "a_layout", "b_layout"),
    small_run=Wmma(),
    more_to_record=presets.forum_cases,
    program=wmma_program,
    own_code=lambda wmma: OwnCode(wmma_source(wmma)),
    can_crash=True,
    compiles_at_run_time=True,
)
