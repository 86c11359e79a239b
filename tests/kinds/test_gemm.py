import re
import shutil
import subprocess
import sys
from functools import cache
from statistics import geometric_mean

import pytest

import tcwork as tc
from tcwork.cuda.compiler import compile_cubin, disassemble, matrix_opcodes_in
from tcwork.kinds import program_for
from tcwork.kinds.gemm.experiment import BEST, OUR_RUNGS, RUNGS, best_rung, rung_code, rung_source
from tcwork.kinds.gemm.races import RACES, RACES_OF_BEST
from tcwork.sources.choice import imposed, live_source, replay_source
from tcwork.sources.live import Live
from tests.support.older_gpu import OlderGpu

OPCODES = {"simt": [], "wmma": ["HMMA"], "mma": ["HMMA"], "wgmma": ["HGMMA"]}
TARGETS = [
    (rung, f"sm_{major}{minor}")
    for rung in OUR_RUNGS
    for major, minor in ((7, 5), (8, 6), (9, 0))
    if RUNGS[rung].runs_on((major, minor)) and not RUNGS[rung].has_plan
]
PORTABLE = [rung for rung in OUR_RUNGS if RUNGS[rung].family in ("wmma", "mma")]


@cache
def sass_of(rung, arch):
    return disassemble(compile_cubin(rung_source(rung), arch))


@pytest.mark.compiler
@pytest.mark.parametrize(("rung", "arch"), TARGETS)
def test_a_rung_compiles_to_its_instructions_and_spills_nothing(rung, arch):
    sass = sass_of(rung, rung_code(tc.Gemm(rung=rung)).arch or arch)
    family, least_sm = RUNGS[rung].family, RUNGS[rung].least_sm
    assert [opcode.split(".")[0] for opcode in matrix_opcodes_in(sass)] == OPCODES[family]
    assert re.findall(r"\b(?:STL|LDL)\b", sass) == []
    assert ("LDGSTS" in sass, "UTMALDG" in sass) == (least_sm == 80, family == "wgmma")
    # Where the compiler doubts the registers, it waits after every wgmma, and a tenth of the speed goes.
    assert len(re.findall("HGMMA.*gsb0", sass)) * 4 == sass.count("HGMMA")


@pytest.mark.compiler
@pytest.mark.parametrize("rung", PORTABLE)
def test_a_rung_fits_the_shared_memory_of_the_smallest_gpu_that_may_run_it(rung):
    arch, kilobytes = ("sm_75", 64) if RUNGS[rung].runs_on((7, 5)) else ("sm_86", 99)
    assert compile_cubin(f"{rung_source(rung)}static_assert(SHARED_BYTES <= {kilobytes} * 1024);", arch)


def test_a_family_names_its_fastest_recorded_rung_with_a_fixed_tile():
    for family, best in BEST.items():
        fixed = [name for name in OUR_RUNGS if RUNGS[name].family == family and not RUNGS[name].has_plan]
        times = {rung: tc.run(tc.Gemm(rung=rung)).gpu_us for rung in fixed}
        assert tc.Gemm(rung=family.upper()).rung == best
        assert times[best] <= 1.01 * min(times.values())


def known_loss(reason):
    """Marks a case in which a claim about `best` is false. The case fails as soon as the claim holds."""
    return pytest.mark.xfail(reason=reason, strict=True, raises=AssertionError)


LOSSES = {
    (1024, 1024, 1024): known_loss("`paired`, with the same plan, is 1.4% faster"),
    (3000, 5000, 1000): known_loss("`paired` is 1.2% faster"),
}


def shares_of_cublas(shape):
    race = replay_source().probe(RACES[shape]).values
    return {rung: cublas_us / own_us for rung, (own_us, cublas_us) in race.items()}


@pytest.mark.parametrize("shape", RACES, ids=str)
def test_in_the_recorded_benchmark_best_reaches_90_percent_of_cublas(shape):
    assert shares_of_cublas(shape)[best_rung((9, 0))] >= 0.9


@pytest.mark.parametrize("shape", [pytest.param(shape, marks=LOSSES.get(shape, ())) for shape in RACES], ids=str)
def test_in_the_recorded_benchmark_best_is_within_1_percent_of_the_fastest_rung(shape):
    shares = shares_of_cublas(shape)
    assert shares[best_rung((9, 0))] >= 0.99 * max(shares.values())


@pytest.mark.parametrize("title", RACES_OF_BEST)
def test_at_shapes_that_it_was_not_tuned_on_best_is_ahead_of_cublas(title):
    assert geometric_mean(shares_of_best(title)) >= 1.05


@pytest.mark.parametrize("title", RACES_OF_BEST)
def test_at_shapes_that_it_was_not_tuned_on_best_keeps_80_percent_of_cublas(title):
    assert min(shares_of_best(title)) >= 0.8


def shares_of_best(title):
    return [cublas_us / own_us for own_us, cublas_us in replay_source().probe(RACES_OF_BEST[title]).values.values()]


def slowdowns_of_best():
    """By recorded shape, the time of `best` over that of the fastest rung."""
    recording, slowdowns = replay_source().recording, {}
    for gemm in recording.experiments():
        if isinstance(gemm, tc.Gemm) and gemm.rung != "cublas":
            shape = gemm.m, gemm.n, gemm.k
            slowdown = tc.run(gemm.replace(rung="best")).gpu_us / recording.get(gemm).gpu_us
            slowdowns[shape] = max(slowdown, slowdowns.get(shape, 0))
    return slowdowns


def test_at_every_recorded_shape_best_is_within_5_percent_of_the_fastest_rung():
    """The bound is wider than the benchmark's, since these runs did not take turns."""
    slowdowns = slowdowns_of_best()
    assert max(slowdowns.values()) <= 1.05, slowdowns


@pytest.mark.parametrize(
    ("gpu", "rung"), [("H100", "split"), ("V100", "padded"), ("A100", "swizzled"), ("RTX 5090", "swizzled")]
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


@pytest.mark.parametrize("gpu", ["H100", "H200"])
def test_the_counters_that_the_lessons_discuss_are_recorded(gpu):
    fixed = [rung for rung in OUR_RUNGS if not RUNGS[rung].has_plan]
    assert [rung for rung in fixed if not tc.run(tc.Gemm(rung=rung), gpu=gpu).measurement.profile] == []


def test_the_cost_of_padding_is_shown_and_counters_are_withheld_when_off(monkeypatch):
    ragged = tc.Gemm(rung="wgmma", m=3000, n=5000, k=1000)
    assert tc.run(ragged).measurement.profile["tensor_active"] > 0
    monkeypatch.setenv("TCWORK_COUNTERS", "off")
    result = tc.run(ragged)
    assert [kernel.role for kernel in result.kernels] == ["conversion", "tensor"]
    assert (result.evidence, result.measurement.profile) == ("sass", None)


@pytest.mark.gpu
@pytest.mark.parametrize("rung", RUNGS)
def test_a_rung_is_right_on_awkward_shapes(rung):
    worker = live_source().worker
    if not RUNGS[rung].runs_on(worker.device().capability):
        pytest.skip(f"it needs {RUNGS[rung].needs}")
    shapes = [(1, 1, 1), (256, 768, 64), (257, 130, 129), (2304, 4400, 200), (4864, 1280, 448)]
    shapes += [(16, 1000, 1000), (1000, 8, 1000), (1000, 40, 512)]  # smaller than a tile
    for m, n, k in shapes:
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


def test_tiles_that_are_mostly_zeros_are_named_and_the_best_rung_is_the_fix():
    result = tc.run(tc.Gemm(rung="paired", m=16))
    assert "fill them with zeros" in result.findings[0].detail
    assert result.fix().after.experiment.rung == best_rung((9, 0))
    assert result.fix().after.gpu_us < 0.75 * result.gpu_us
    assert tc.run(tc.Gemm(rung="paired", m=3000, n=5000, k=1000)).findings == ()


@pytest.mark.parametrize("size", ["n", "k"])
def test_cublas_at_an_odd_size_is_not_called_healthy_or_advised(size):
    ours, cublas = (tc.run(tc.Gemm(rung=rung, **{size: 4097})) for rung in ("wgmma", "cublas"))
    assert cublas.gpu_us > 2 * ours.gpu_us
    assert [finding.id for finding in cublas.findings] == ["unaligned-size"]
    assert "needs no such copy" not in ours.findings[0].detail
