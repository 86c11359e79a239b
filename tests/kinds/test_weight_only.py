"""Our kernel for int8 weights: its program in the emulator and on a GPU, and its rules."""

import ctypes
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

import tcwork as tc
from tcwork.cuda.compiler import compile_ptx, matrix_opcodes
from tcwork.emulator import decode, encode, launch
from tcwork.kinds.matmul.program import matmul_program, weight_only_source
from tcwork.model.probe import Probe
from tcwork.sources.choice import live_source

FUSED = tc.Matmul(dtype="int8", b_layout="col_major", scale_per="row", quantize="weight-only-fused", m=8)
AWKWARD = [
    FUSED.replace("1x1x1"),
    FUSED.replace("19x37x600"),
    FUSED.replace("5x20x80 scale_per=tensor b_layout=row_major data=outliers"),
    FUSED.replace("3x20x9 pad_to=24"),
]


def emulate(arrays, sizes, grid, block, shared_bytes):
    ptx, _ = compile_ptx(weight_only_source())
    arguments = dict(zip(["x", "w", "scales", "y", "m", "n", "k"], [*arrays, *sizes], strict=True))
    run = launch(ptx, "weight_only_matmul", arguments, grid, block, shared_bytes, unwritten=["y"], seconds=60)
    assert run.is_finished
    assert not run.faults
    return run


@pytest.fixture
def emulated(prepare, monkeypatch):
    """Prepares the real program, whose launches go to the emulator. Its GPU is an Ampere with two SMs."""
    import torch

    from tcwork.cuda import job

    def kernel(grid, block, arguments, shared_mem):
        m, n, k = map(int, arguments[4:])
        places = zip(arguments[:4], (2 * m * k, n * k, 4 * n, 2 * m * n), strict=True)
        arrays = [np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(int(at))) for at, size in places]
        emulate(arrays, arguments[4:], grid, block, shared_mem)

    cuda = SimpleNamespace(Stream=SimpleNamespace(from_external=nullcontext))
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(RawKernel=lambda *_: kernel, cuda=cuda))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: SimpleNamespace(multi_processor_count=2))
    yield prepare
    job._opened.cache_clear()


@pytest.mark.torch
@pytest.mark.compiler
@pytest.mark.parametrize("layer", AWKWARD, ids=repr)
def test_the_program_is_right_and_has_no_fault_in_the_emulator(emulated, layer):
    from tcwork.cuda import checker

    correct, error = checker.check(emulated(layer))
    assert correct
    assert error < 0.02


@pytest.mark.torch
@pytest.mark.compiler
def test_the_copied_layer_refuses_what_the_kernel_would_misread(emulated):
    program = emulated(FUSED.replace("2x16x32")).call.__globals__
    a, b8, scale = program["a"], program["b8"], program["b_scale"]
    mistakes = {
        "convert": (a, b8, scale.bfloat16()),
        "copy the slice": (a, b8.T.contiguous().T, scale),
        "pad K": (a[:, :24].contiguous(), b8[:, :24].contiguous(), scale),
        "each output a scale": (a, b8, scale[:1]),
        "no backward pass": (a.clone().requires_grad_(), b8, scale),
    }
    for said, operands in mistakes.items():
        with pytest.raises(AssertionError, match=said):
            program["layer"](*operands)


@pytest.mark.compiler
@pytest.mark.parametrize("warps", [4, 10])
def test_every_int8_value_is_widened_exactly_and_loaded_once_for_every_16_tokens(warps):
    weights = np.arange(-128, 128, dtype=np.int8).reshape(4, 64).repeat(4, axis=0)
    x, y = encode(np.eye(64), "bf16"), np.zeros((64, 16), np.uint16)
    run = emulate([x, weights, np.ones(16, np.float32), y], np.int32([64, 16, 64]), 4, 32 * warps, warps * 1280)
    assert np.array_equal(decode(y, "bf16"), weights.T)
    of_weights = min(run.accesses, key=lambda access: access.line)
    assert (of_weights.bytes, of_weights.sector_efficiency) == (4 * weights.size, 1)


@pytest.mark.compiler
@pytest.mark.parametrize("arch", ["sm_80", "sm_120"])
def test_it_compiles_to_tensor_core_instructions_from_ampere_on(arch):
    assert matrix_opcodes(weight_only_source(), arch) == ("HMMA.16816.F32.BF16",)


@pytest.mark.torch
def test_an_older_gpu_is_refused_before_anything_is_compiled(prepare, monkeypatch):
    from tcwork.cuda.job import Refusal

    monkeypatch.setattr("torch.cuda.get_device_capability", lambda: (7, 5))
    with pytest.raises(Refusal, match="needs an Ampere or later GPU, and this one is sm_75"):
        prepare(FUSED)


@pytest.mark.parametrize(
    ("settings", "gpu", "expected"),
    [
        ("quantize=weight-only", "A100", {"scaling-overhead": [{"quantize": "weight-only-fused"}, {"dtype": "bf16"}]}),
        ("quantize=weight-only m=256", "A100", {"scaling-overhead": [{"dtype": "bf16"}]}),
        ("quantize=weight-only dtype=fp8", "A100", {"scaling-overhead": [{"dtype": "bf16"}]}),
        ("m=8", "A100", {"memory-bound": []}),
        ("m=16 n=1001 k=4095 b_layout=row_major", "A100", {}),
        ("m=16 n=4088 data=outliers scale_per=tensor", "RTX 4090", {}),
        ("m=256", "A100", {"too-many-tokens": [{"dtype": "bf16"}]}),
        ("m=256", "T4", {"instruction-unsupported": [{"dtype": "fp16"}]}),
    ],
)
def test_what_the_rules_expect(settings, gpu, expected):
    findings = tc.run(FUSED.replace(settings), gpu=gpu).findings
    assert {finding.id: [change.fields for change in finding.changes] for finding in findings} == expected


def test_the_recording_shows_what_lesson_12_says():
    def speedup(tokens):
        layer = FUSED.replace(m=tokens, n=14336)
        return tc.run(layer.replace(dtype="bf16")).gpu_us / tc.run(layer).gpu_us

    assert speedup(64) < 1 < speedup(32) < 1.5 < min(map(speedup, (1, 8, 16)))
    fix = tc.run(FUSED.replace(n=14336, quantize="weight-only")).fix()
    assert fix.worked
    assert fix.changes == {"quantize": "weight-only-fused"}
    assert [kernel.role for kernel in fix.after.kernels] == ["tensor"]


@pytest.mark.torch
def test_the_benchmark_times_only_a_right_layer(prepare, monkeypatch):
    import torch

    from tcwork.commands.bench import weight_only as bench

    monkeypatch.setattr(bench, "time_call", lambda *_: SimpleNamespace(gpu_us=7))
    w8, scale = torch.randint(-127, 128, (16, 32), dtype=torch.int8), torch.rand(16).bfloat16()
    assert bench.checked_time(bench.Contender(bench.widening, [w8, scale], w8 * scale.float()[:, None]), 2, None) == 7
    with pytest.raises(tc.TcworkError, match="so it is not timed"):
        bench.checked_time(bench.Contender(bench.widening, [w8, scale], w8), 2, None)


@pytest.fixture
def ampere():
    if live_source().worker.device().capability < (8, 0):
        pytest.skip("it needs an Ampere or later GPU")
    return live_source()


@pytest.mark.gpu
@pytest.mark.parametrize("layer", [*AWKWARD[1:3], FUSED.replace("2x1100000x16")], ids=repr)
def test_it_is_right_on_a_gpu(ampere, layer):
    result = tc.run(layer)
    assert (result.correct, result.verdict) == (True, "tensor-cores"), result.reason


@pytest.mark.gpu
def test_a_cuda_graph_captures_the_layer(ampere):
    replaying = """
expected, graph = -call(), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    out = call()
a.neg_()
graph.replay()
readings = {"error": ((out - expected).norm() / expected.norm()).item()}
"""
    assert ampere.probe(Probe("graph", matmul_program(FUSED).setup + replaying)).values["error"] < 0.01
