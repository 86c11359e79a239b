"""What the learner's Triton kernels give the rest of tcwork. The rules are those for our own."""

from tcwork.kinds.kind import Kind, OwnCode
from tcwork.kinds.own_triton.experiment import OwnTriton
from tcwork.kinds.triton.observation import TritonObservation

KIND = Kind(
    experiment=OwnTriton,
    observation=TritonObservation,
    # With the sizes, since the launch may choose its constants by them.
    own_code=lambda own: OwnCode(f"{own!r}\n{own.source}", is_cuda=False),
)
