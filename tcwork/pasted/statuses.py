"""Messages that are recognised, but do not name their own cause: what each means, and how to get the cause."""

from __future__ import annotations

import re
from typing import NamedTuple


class Status(NamedTuple):
    name: str
    pattern: str
    meaning: str
    next_step: str
    suspects: tuple[str, ...] = ()  # failure modes that end in this message


_GET_THE_LOG = (
    "Run again with `CUDNN_LOGLEVEL_DBG=2 CUDNN_LOGDEST_DBG=stderr` (cuDNN 8: `CUDNN_LOGWARN_DBG=1` for the first), "
    "and paste the lines that hold `Reason:`."
)
_READ_THE_LOG = (
    "The log's reasons are not ones that tcwork knows. Each is the condition that failed, and the first is the "
    "innermost: look for the sizes, strides or types that it names."
)
_AUDIT_IT = "Wrap the call in `tc.audit(lambda: ...)`, which sees its types, strides and addresses."
_GRAPH = ("fixed-engine", "graph-pattern", "shared-memory", "graph-strides", "head-dim")

STATUSES = (
    Status(
        "No cuDNN execution plan",
        r"No (?:valid )?execution plans|cudnnGraphNotSupportedError|No (?:valid )?engine config",
        "No engine of this cuDNN takes the graph on this card.", _GET_THE_LOG, _GRAPH[1:],
    ),
    Status(
        "CUDNN_STATUS_NOT_SUPPORTED",
        r"CUDNN_STATUS_NOT_SUPPORTED|isLegacyAlgoSupported|cudnn.status\W{0,3}(?:9|30[01]\d)\b",
        "cuDNN found the call valid, but the engine or algorithm that was asked cannot do it. The status is the same "
        "whatever the reason. As a warning it is harmless: the next engine was tried.",
        _GET_THE_LOG, (*_GRAPH, "layout-dtype", "algorithm", "channel-multiple"),
    ),
    Status(
        "CUDNN_STATUS_BAD_PARAM", r"CUDNN_STATUS_BAD_PARAM|cudnn.status\W{0,3}(?:3|20[01]\d)\b",
        "A descriptor is invalid, or two of them disagree.", _GET_THE_LOG,
        ("layout-dtype", "channel-multiple", "graph-alignment"),
    ),
    Status(
        "Unable to find an engine", r"(?:GET|FIND) was unable to find an engine|Unable to find a valid cuDNN algorithm",
        "PyTorch tried every engine that cuDNN offered for a convolution. Too little free memory ends this way too.",
        _AUDIT_IT, ("dtype-unsupported", "library-mismatch"),
    ),
    Status(
        "CUBLAS_STATUS_NOT_SUPPORTED", "CUBLAS_STATUS_NOT_SUPPORTED",
        "cuBLAS has no kernel for this combination of types, layouts, sizes and addresses on this card.", _AUDIT_IT,
        ("dtype-unsupported", "operand-layout", "size-limit", "unaligned-address"),
    ),
    Status(
        "No code for this card", r"no kernel image is available|(?:CUBLAS|CUDNN)_STATUS_\w*ARCH_MISMATCH",
        "The library was built without this card's architecture. Builds for CUDA 13 have none before Turing.",
        "Compare `torch.cuda.get_arch_list()` with `torch.cuda.get_device_capability()`, or run `tcwork doctor`.",
    ),
    Status(
        "An incomplete fragment type", r"incomplete type .{0,30}wmma::fragment",
        "`mma.h` declares no fragment of this type and shape for the architecture that was compiled for.",
        "Check the `-arch` option, and then the shape.", ("wmma-arch", "wmma-tile"),
    ),
    Status(
        "Misaligned address", "misaligned.?address",
        "A kernel made a wide access at an address that is no multiple of its width, and the CUDA context is lost.",
        "Run the program under `compute-sanitizer`, which names the kernel.", ("wmma-alignment",),
    ),
    Status(
        "The compiler's set-up", r"cannot open source file .(?:mma|cuda_\w+)\.h|invalid value for --gpu-architecture",
        "NVRTC lacks CUDA's headers, or does not know this card: it is missing a package, or is of another version.",
        "Run `tcwork doctor`.", ("wmma-headers",),
    ),
    Status(
        "A library failed to start or to run",
        r"(?:CUBLAS|CUDNN)_STATUS_(?!SUCCESS)[A-Z]|cudnn.status\W{0,3}(?:[124678]|100\d|[45]00\d)\b",
        "This is not about Tensor Cores as such. It often follows a full GPU memory, a mismatched installation or an "
        "earlier kernel's fault.",
        "Run again with `CUDA_LAUNCH_BLOCKING=1`, so that the first error is reported where it happens.",
    ),
)  # fmt: skip


def status_in(text: str) -> Status | None:
    one_line = " ".join(text.split())
    found = next((status for status in STATUSES if re.search(status.pattern, one_line, re.IGNORECASE)), None)
    if found and found.next_step == _GET_THE_LOG and "Reason:" in one_line:
        return found._replace(next_step=_READ_THE_LOG)
    return found
