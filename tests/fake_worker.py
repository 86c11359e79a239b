"""A stand-in for the GPU session behind the real worker loop. It answers from the recording.

Some batch sizes of Conv make it misbehave.
"""

import dataclasses
import os
import sys
import time
from multiprocessing.connection import Connection

from tcwork.experiments import from_dict
from tcwork.gpu.worker import serve
from tcwork.recordings import SHIPPED, Recording

DIES, DAWDLES, HAS_A_BUG, LACKS_A_PACKAGE = 901, 902, 903, 904


def start():
    if os.environ.get("FAKE_BROKEN"):
        raise OSError("libcudnn.so.9: cannot open shared object file")
    recording = Recording.load(SHIPPED)

    def answer(request):
        if request["ask"] == "device":
            versions = recording.device.versions | {"pid": str(os.getpid())} if os.environ.get("FAKE_PID") else None
            return {"device": vars(recording.device) | ({"versions": versions} if versions else {})}
        if request["ask"] == "rest":
            return {}
        print("libraries write to stdout too", flush=True)
        mischief = request["experiment"].get("n")
        if mischief == DIES:
            os._exit(7)
        if mischief == DAWDLES:
            time.sleep(40)
        if mischief == HAS_A_BUG:
            raise KeyError("ours")
        if mischief == LACKS_A_PACKAGE or os.environ.get("FAKE_LACKS", "?") in request["experiment"].values():
            raise ImportError("No module named 'cupy'")
        measurement = recording.get(from_dict(request["experiment"]))
        if request["ask"] == "profile":
            return {"counted": measurement.profile}
        if request["ask"] == "count":
            if os.environ.get("FAKE_DENIED"):
                return {"denied": "CUPTI_ERROR_INSUFFICIENT_PRIVILEGES"}
            return {"counted": {kernel.name: kernel.counted_matrix_math for kernel in measurement.kernels}}
        is_shared = bool(os.environ.get("FAKE_SHARED"))
        bare = dataclasses.replace(measurement.with_counters({}), matrix_opcodes=None, gpu_was_shared=is_shared)
        return {"measurement": bare.to_dict(), "fatal": measurement.status == "crashed"}

    return answer


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), start, idle=float(os.environ.get("FAKE_IDLE", 60)))
