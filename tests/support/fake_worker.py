"""A stand-in for the GPU session, behind the real worker loop and dispatcher. It answers from the recording.

Some batch sizes of Conv make it misbehave, and so do the FAKE_ variables.
"""

import dataclasses
import os
import sys
import time
from multiprocessing.connection import Connection

from tcwork.model.errors import CountersUnavailable, OutOfGpuMemory
from tcwork.model.measurement import COLD_L2, Measurement
from tcwork.sources.recording import SHIPPED, Recording, Replay
from tcwork.sources.worker.server import serve

DIES, DAWDLES, HAS_A_BUG, LACKS_A_PACKAGE, FILLS_THE_GPU = 901, 902, 903, 904, 905


def as_if_timed_today(measurement):
    """A recorded measurement with the label of today's timer, as a real worker's has."""
    return measurement and dataclasses.replace(measurement, timing_method=measurement.timing_method and COLD_L2)


class FakeSession:
    def __init__(self):
        if os.environ.get("FAKE_BROKEN"):
            raise OSError("libcudnn.so.9: cannot open shared object file")
        self._recording = Recording.load(SHIPPED)
        self.device = self._recording.device
        if os.environ.get("FAKE_PID"):
            self.device = dataclasses.replace(self.device, versions=self.device.versions | {"pid": str(os.getpid())})

    def measure(self, experiment):
        uncounted = self._recorded(experiment).with_counters({})
        return dataclasses.replace(uncounted, matrix_opcodes=None, gpu_was_shared=bool(os.environ.get("FAKE_SHARED")))

    def time_only(self, experiment):
        return dataclasses.replace(self.measure(experiment), correct=None, error=None)

    def try_once(self, experiment):
        recorded = self._recorded(experiment)
        return Measurement("ran", self.device, attempts=recorded.attempts) if recorded.status == "ran" else recorded

    def count(self, experiment):
        if os.environ.get("FAKE_DENIED"):
            raise CountersUnavailable("CUPTI_ERROR_INSUFFICIENT_PRIVILEGES", is_permanent=True)
        if self.has_lost_context():
            raise CountersUnavailable("The CUDA context was lost during the reading.")
        if os.environ.get("FAKE_FAILED_READING"):
            raise RuntimeError("CUDA error: unspecified launch failure")
        return {kernel.name: kernel.counted_matrix_math for kernel in self._recorded(experiment).kernels}

    def count_together(self, experiments):
        return {name: counted for experiment in experiments for name, counted in self.count(experiment).items()}

    def profile(self, experiment):
        return self._recorded(experiment).profile

    def probe(self, probe):
        return self._recording.reading(probe)

    def replay(self, workload):
        arguments = dict(workload.arguments)
        if arguments.get("n") == FILLS_THE_GPU:
            raise OutOfGpuMemory("The replay does not fit.")
        return as_if_timed_today(Replay(self._recording).replay(workload))

    def count_replay(self, workload):
        return {repr(workload): True}

    def free_memory(self):
        return int(os.environ.get("FAKE_FREE_GIB", 70)) * 2**30

    def has_lost_context(self):
        return os.environ.get("FAKE_FAILED_READING") == "lost context"

    def _recorded(self, experiment):
        print("libraries write to stdout too", flush=True)
        fields = experiment.to_dict()
        mischief = fields.get("n")
        if mischief == DIES:
            os._exit(7)
        if mischief == DAWDLES:
            time.sleep(40)
        if mischief == HAS_A_BUG:
            raise KeyError("ours")
        if mischief == LACKS_A_PACKAGE or os.environ.get("FAKE_LACKS", "?") in fields.values():
            raise ImportError("No module named 'cupy'")
        return as_if_timed_today(self._recording.get(experiment))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), FakeSession, idle=float(os.environ.get("FAKE_IDLE", 60)))
