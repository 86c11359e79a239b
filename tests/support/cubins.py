"""Our kernels as another CUDA version compiles them, to be checked on a Hopper GPU whatever its own version.

python -m tests.support.cubins build FOLDER   compiles them with CUDA 12.8; needs no GPU
python -m tests.support.cubins check FOLDER   runs those cubins in place of the ones that the runners would compile
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import tcwork as tc
from tcwork.kinds import program_for
from tcwork.kinds.gemm.experiment import OUR_RUNGS, RUNGS, ideas_of
from tcwork.kinds.wmma.experiment import FRAGMENTS

ENVIRONMENTS = {version: Path(__file__).parents[2] / ".venv" / f"cuda-{version}" for version in ("12.8", "13.0")}
SHAPE = {"m": 2304, "n": 1100, "k": 456}
EXPERIMENTS = {rung: tc.Gemm(rung=rung, **SHAPE) for rung in OUR_RUNGS if not RUNGS[rung].has_plan} | {
    f"wmma-{dtype}-{tile}": tc.Wmma(dtype=dtype, tile=tile, **SHAPE)
    for dtype, fragment in FRAGMENTS.items()
    for tile in fragment.tiles
}
FOR_HOPPER = {name: (program_for(experiment).setup, 90) for name, experiment in EXPERIMENTS.items()}


def compiling_a_plan(rung, plan):
    """The rung's program up to its question to the GPU, and then the compilation of this plan."""
    opening = program_for(tc.Gemm(rung=rung)).opening.partition("\nat_once =")[0]
    return f"{opening}\ncompiled({plan!r}, {ideas_of(rung)}, {plan.splits > 1})", 90


def build(programs, version, folder):
    """Gives what the compiler's process printed."""
    (folder / "programs.json").write_text(json.dumps(programs))
    script = Path(__file__).with_name("compile_programs.py")
    command = [ENVIRONMENTS[version] / "bin" / "python", "-I", script, folder / "programs.json", folder]
    done = subprocess.run(command, env=os.environ | {"CUPY_CACHE_IN_MEMORY": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout.strip()


def check(folder):
    import cupy

    from tcwork.sources.worker.session import start_session

    session, module, loaded = start_session(), cupy.RawModule, []

    def carried(**_):
        loaded.append(name)
        return module(path=str(folder / f"{name}.cubin"))

    cupy.RawModule = carried
    cupy.RawKernel = lambda _source, kernel, **_: carried().get_function(kernel)
    for name, experiment in EXPERIMENTS.items():
        measured = session.measure(experiment)
        print(f"{name}: {measured.status}, correct={measured.correct}, {measured.gpu_us} us {measured.reason or ''}")
        assert measured.correct
    assert loaded == list(EXPERIMENTS)


if __name__ == "__main__":
    action, folder = sys.argv[1], Path(sys.argv[2])
    folder.mkdir(exist_ok=True)
    print(build(FOR_HOPPER, "12.8", folder)) if action == "build" else check(folder)
