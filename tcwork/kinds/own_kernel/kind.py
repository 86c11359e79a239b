"""What the learner's kernels give the rest of tcwork."""

from __future__ import annotations

from tcwork.diagnosis.observation import Observation
from tcwork.kinds.kind import Kind, OwnCode
from tcwork.kinds.own_kernel.experiment import OwnKernel
from tcwork.kinds.own_kernel.kernel import KERNEL, own_source

KIND = Kind(experiment=OwnKernel, observation=Observation, own_code=lambda own: OwnCode(own_source(own), kernel=KERNEL))
