import re
import shutil
import subprocess
import sys

import pytest

import tcwork as tc
from tcwork.cuda.compiler import compile_cubin, disassemble, matrix_opcodes_in
from tcwork.kinds import program_for
from tcwork.kinds.gemm.experiment import BEST, EVERY_RUNG, OUR_RUNGS, RUNGS
from tcwork.kinds.gemm.kernel import rung_code, rung_source
from tcwork.kinds.gemm.tiling import TILES
from tcwork.sources.choice import imposed, live_source, replay_source
from tcwork.sources.live import Live
from tests.support.older_gpu import OlderGpu

OPCODES = {"simt": [], "wmma": ["HMMA"], "mma": ["HMMA"], "wgmma": ["HGMMA"]}
TARGETS = [
    (rung, f"sm_{major}{minor}")
    for rung in EVERY_RUNG
    for major, minor in ((7, 5), (8, 6), (9, 0))
    if rung != "cublas" and EVERY_RUNG[rung].runs_on((major, minor))
]
PORTABLE = [rung for rung in OUR_RUNGS if RUNGS[rung].family in ("wmma", "mma")]


@pytest.mark.compiler
@pytest.mark.parametrize(("rung", "arch"), TARGETS)
def test_a_rung_compiles_to_its_instructions_and_spills_nothing(rung, arch):
    code = rung_code(tc.Gemm(rung=rung))
    sass = disassemble(compile_cubin(code.source, code.arch or arch))
    family, least_sm = EVERY_RUNG[rung].family, EVERY_RUNG[rung].least_sm
    widths = len({bn for _, bn in TILES}) if rung == "tiles" else 1
    assert [opcode.split(".")[0] for opcode in matrix_opcodes_in(sass)] == widths * OPCODES[family]
    assert re.findall(r"\b(?:STL|LDL)\b", sass) == []
    assert ("LDGSTS" in sass, "UTMALDG" in sass) == (least_sm == 80, family == "wgmma")
    # Where the compiler doubts the registers, it waits after every wgmma, and a tenth of the speed goes.
    assert len(re.findall("HGMMA.*gsb0", sass)) * 4 == sass.count("HGMMA")


@pytest.mark.compiler
@pytest.mark.parametrize("rung", PORTABLE)
def test_a_rung_fits_the_shared_memory_of_the_smallest_gpu_that_may_run_it(rung):
    arch, kilobytes = ("sm_75", 64) if RUNGS[rung].runs_on((7, 5)) else ("sm_86", 99)
    assert compile_cubin(f"{rung_source(rung)}static_assert(SHARED_BYTES <= {kilobytes} * 1024);", arch)


def test_a_family_names_its_fastest_recorded_rung():
    for family, best in BEST.items():
        times = {rung: tc.run(tc.Gemm(rung=rung)).gpu_us for rung in RUNGS if RUNGS[rung].family == family}
        assert tc.Gemm(rung=family.upper()).rung == best
        assert times[best] <= 1.01 * min(times.values())


def test_best_is_the_fastest_rung_at_every_recorded_shape():
    recording = replay_source().recording
    for gemm in recording.experiments():
        if isinstance(gemm, tc.Gemm) and gemm.rung != "cublas":
            assert tc.run(gemm.replace(rung="best")).gpu_us <= 1.02 * recording.get(gemm).gpu_us, gemm


@pytest.mark.parametrize(
    ("gpu", "rung"), [("H100", "async-store"), ("V100", "padded"), ("A100", "swizzled"), ("RTX 5090", "swizzled")]
)
def test_best_is_a_rung_that_the_gpu_can_run(gpu, rung):
    result = tc.run(tc.Gemm(rung="Best"), gpu=gpu)
    assert (result.experiment.rung, result.findings) == (rung, ())


@pytest.mark.parametrize(("name", "rung", "offered"), [("T4", "wmma", "padded"), ("RTX 5090", "wgmma", "swizzled")])
def test_a_rung_that_the_gpu_lacks_is_refused_beside_its_recording(gpu, name, rung, offered):
    with imposed(Live(OlderGpu(gpu(name)))):
        result = tc.run(tc.Gemm(rung=rung))
    assert [(finding.id, finding.fix) for finding in result.findings] == [
        ("instruction-unsupported", {"rung": offered})
    ]
    assert (result.status, result.recorded_twin.source, result.recorded_twin.correct) == ("refused", "recorded", True)


def test_the_cost_of_padding_is_shown_and_counters_are_withheld_when_off(monkeypatch):
    ragged = tc.Gemm(rung="wgmma", m=3000, n=5000, k=1000)
    assert tc.run(ragged).measurement.profile["tensor_active"] > 0
    monkeypatch.setenv("TCWORK_COUNTERS", "off")
    result = tc.run(ragged)
    assert [kernel.role for kernel in result.kernels] == ["conversion", "tensor"]
    assert (result.evidence, result.measurement.profile) == ("sass", None)


@pytest.mark.gpu
@pytest.mark.parametrize("rung", EVERY_RUNG)
def test_a_rung_is_right_on_awkward_shapes(rung):
    worker = live_source().worker
    if not EVERY_RUNG[rung].runs_on(worker.device().capability):
        pytest.skip(f"it needs {EVERY_RUNG[rung].needs}")
    shapes = [(1, 1, 1), (256, 768, 64), (257, 130, 129), (2304, 4400, 200), (4864, 1280, 448)]
    one_for_each_other_tile = [(1000, 1000, 1000), (1500, 1500, 520)] if rung == "tiles" else []
    for m, n, k in shapes + one_for_each_other_tile:
        measured = worker.measure(tc.Gemm(rung=rung, m=m, n=n, k=k))
        assert measured.correct, (m, n, k, measured.reason, measured.error)


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_the_portable_rungs_are_clean_under_the_sanitizer_in_both_their_sizes(tool, tmp_path):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer is not installed")
    capability = live_source().worker.device().capability
    rungs = [rung for rung in PORTABLE if RUNGS[rung].runs_on(capability)]
    setups = [program_for(tc.Gemm(rung=rung, m=300, n=200, k=250)).setup for rung in rungs]
    setups += [setup.replace("HAS_ROOM ?", "false ?") for setup in setups if "HAS_ROOM ?" in setup]
    verify = "\nassert (call().cpu().float() - a.cpu().float() @ b.cpu().float().T).abs().max() < 0.1\n"
    (tmp_path / "rungs.py").write_text("".join(setup + verify for setup in setups))
    command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=9", "--kernel-name=kns=gemm_", sys.executable]
    done = subprocess.run([*command, "rungs.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    assert re.search(r"SUMMARY: 0 (errors|hazards)", done.stdout)


@pytest.mark.parametrize("size", ["n", "k"])
def test_cublas_at_an_odd_size_is_not_called_healthy_or_advised(size):
    ours, cublas = (tc.run(tc.Gemm(rung=rung, **{size: 4097})) for rung in ("wgmma", "cublas"))
    assert cublas.gpu_us > 2 * ours.gpu_us
    assert [finding.id for finding in cublas.findings] == ["unaligned-size"]
    assert "needs no such copy" not in ours.findings[0].detail
