"""Failure modes of the GPU or its software, whatever the operation."""

from __future__ import annotations

import re

from tcwork.diagnosis.failure_mode import sign
from tcwork.diagnosis.messages import NO_ENGINE_FOUND, XLA_CUDNN_FAILURE
from tcwork.diagnosis.observation import MIXED_LIBRARIES, Observation
from tcwork.diagnosis.rules import Diagnosis, failure_mode
from tcwork.model import gpus

_DENIED = "ERR_NVGPUCTRPERM|INSUFFICIENT_PRIVILEGES"
_PROFILER_REFUSED = "The profiler was denied access to the counters. Your program is not at fault."
_NOT_THIS_CALL = "The fault is in the installation, not in this call."
ONE_CUDNN = (
    "Unset `LD_LIBRARY_PATH`, and check that `pip list` shows `nvidia-cudnn-cu12` or `nvidia-cudnn-cu13`, not both. "
    "If it shows both, uninstall both, and install the one that your torch asks for."
)
_NO_C_COMPILER, _NEEDS_GCC = "Failed to find C compiler", "Neither gcc nor clang is on the PATH."

OPEN_COUNTERS = (
    "An administrator can allow access with `echo options nvidia NVreg_RestrictProfilingToAdminUsers=0 | "
    "sudo tee /etc/modprobe.d/nvidia-profiling.conf`, followed by a reboot."
)
OPEN_COUNTERS_ON_WINDOWS = (
    "In Windows, open the NVIDIA Control Panel as an administrator, enable Desktop > Developer Settings, and under "
    "Manage GPU Performance Counters allow all users. Then run `wsl --shutdown`."
)
OPEN_COUNTERS_IN_A_CONTAINER = "Start the container with `--cap-add=SYS_ADMIN`, or have the host allow all users."


@failure_mode(
    "no-tensor-cores",
    Observation,
    harm="slow",
    lesson="00",
    title="This GPU has no Tensor Cores",
    cause="Tensor Cores were introduced with Volta. The GTX 16 series and some small Quadros report compute "
    "capability 7.5 but do not have them. Set `TCWORK_MODE=replay` to explore a recording from a GPU that does.",
    holds_on="From documentation.",
    reproducer=None,
    signs=[
        sign(
            "may run slowly with dtype policy mixed_float16 because (?:it|they) do(?:es)? not have compute capability",
            "TensorFlow found a GPU that is older than Volta.",
            severity="warning",
            next_step="Keep the float32 policy on this GPU, unless you need the memory that float16 saves.",
        ),
        sign(
            r"AMP only support NVIDIA GPU with Compute Capability 7\.0",
            "PaddlePaddle found a GPU that is older than Volta.",
            severity="warning",
            next_step="Keep fp32 on this GPU, unless you need the memory that fp16 saves.",
        ),
        sign(
            "too old to be supported by the triton|Triton only supports devices of CUDA Capability",
            "Triton, which `torch.compile` uses, does not support a GPU this old.",
            title="This GPU is too old for Triton",
            cause="Triton needs Volta or later, and recent releases need a newer generation still.",
            next_step="Run without `torch.compile`; `TORCHDYNAMO_DISABLE=1` switches it off.",
        ),
    ],
)
def no_tensor_cores(seen: Observation) -> Diagnosis:
    if gpus.has_tensor_cores(seen.device):
        return None
    return f"The {seen.device.name} has only CUDA cores.", []


@failure_mode(
    "library-mismatch",
    Observation,
    harm="refused",
    lesson="00",
    title="Parts of two cuDNN versions are loaded",
    cause="cuDNN consists of several libraries that load each other by name, and all must have the same version. A "
    "system cuDNN on the library path mixes versions, and so does installing both the cu12 and cu13 wheels, which "
    f"write the same files. {ONE_CUDNN}",
    holds_on="cuDNN 8 and later. From documentation and public reports.",
    reproducer=None,
    signs=[
        sign(rf"{MIXED_LIBRARIES.pattern}|libcudnn\w*\.so\S*: undefined symbol", _NOT_THIS_CALL),
        sign(
            r"Loaded runtime CuDNN library: ([\d.]{1,12}) but source was compiled with: (\d[\d.]{0,10}\d)",
            lambda found: f"cuDNN {found[1]} was loaded, and the library was built for {found[2]}.",
            severity="fatal",
            title="The loaded cuDNN does not match the one that JAX or TensorFlow was built for",
            cause="It needs the same major version, and at least the same minor one. PyTorch pins its own cuDNN, so "
            "installing or importing it can bring an older one, and so can `LD_LIBRARY_PATH`.",
            next_step="Unset `LD_LIBRARY_PATH`, and install it with its CUDA extra in an environment of its own.",
        ),
    ],
    ends_in=[NO_ENGINE_FOUND, XLA_CUDNN_FAILURE],
)
def library_mismatch(seen: Observation) -> Diagnosis:
    if seen.has_mixed_libraries:
        return _NOT_THIS_CALL, []
    return None


@failure_mode(
    "no-c-compiler",
    Observation,
    harm="refused",
    lesson="11",
    title="Triton finds no C compiler",
    cause="Triton, which `torch.compile` uses too, builds a small C launcher for its kernels. Install gcc and Python's "
    "headers, as with `sudo apt install gcc python3-dev`, or name another compiler in `CC`.",
    holds_on="From Triton's source.",
    reproducer=None,
    signs=[sign(_NO_C_COMPILER, _NEEDS_GCC, next_step="Install gcc and Python's headers, or set `CC`.")],
)
def no_c_compiler(seen: Observation) -> Diagnosis:
    return (_NEEDS_GCC, []) if _NO_C_COMPILER in seen.error_text else None


@failure_mode(
    "counters-denied",
    Observation,
    harm="refused",
    lesson="00",
    title="The driver denies access to the hardware counters",
    cause="Most desktop drivers let only administrators read them. Kernel names and durations need no permission, "
    f"so tcwork continues with weaker evidence. {OPEN_COUNTERS} {OPEN_COUNTERS_IN_A_CONTAINER} "
    f"Under WSL2: {OPEN_COUNTERS_ON_WINDOWS}",
    holds_on="From documentation.",
    reproducer=None,
    signs=[
        sign(
            _DENIED, _PROFILER_REFUSED, severity="warning", next_step="Ask for access, or use `nsys`, which needs none."
        ),
    ],
)
def counters_denied(seen: Observation) -> Diagnosis:
    if re.search(_DENIED, seen.error_text):
        return _PROFILER_REFUSED, []
    return None
