"""Typical wrong answers fail and say why, and right ones pass. test_lessons.py runs the published solutions."""

import math
import re

import numpy as np
import pytest

import tcwork as tc
from tcwork.course import check, progress
from tcwork.course.exercises import Repair
from tcwork.course.kernels import KernelTask
from tcwork.course.lessons import all_exercises
from tcwork.course.triton_task import TritonTask
from tcwork.diagnosis.failure_mode import Change
from tcwork.sources.choice import imposed, replay_source
from tcwork.sources.live import Live
from tests.support.lessons import PATHS, PUZZLES, solutions, tasks
from tests.support.older_gpu import OlderGpu

KERNELS = {
    name: code.partition("\n")[2]
    for path in PATHS.values()
    for name, code in solutions(path).items()
    if code.startswith("%%cuda") and path != PUZZLES
}
REPAIRS = [each for each in all_exercises().values() if isinstance(each, Repair)]
REPAIRED = KERNELS["repair-kernel"]
LINEAR, RAGGED = KERNELS["linear-kernel"], KERNELS["ragged-kernel"]
ON_CUDA_CORES = """#include <cuda_fp16.h>
extern "C" __global__ void matmul(const half* a, const half* b, float* c, int m, int n, int k) {
    for (int i = threadIdx.x; i < 256; i += 32) {
        int row = blockIdx.y * 16 + i / 16, col = blockIdx.x * 16 + i % 16;
        float sum = 0;
        for (int j = 0; j < k; j++) sum += float(a[row * k + j]) * float(b[col * k + j]);
        c[row * n + col] = sum;
    }
}"""


def start(name, **changes):
    return all_exercises()[name].start.replace(**changes)


def change(**fields):
    return Change(fields)


def names(*uses_tensor_cores):
    cell = tasks(PATHS["00-start-here.ipynb"])["kernel-names"]
    return dict(zip(re.findall(r'"(.+)": None', cell), uses_tensor_cores, strict=True))


def blocks(b, sign=1):
    return np.kron(b.real, np.eye(2)) + sign * np.kron(b.imag, [[0, 1], [-1, 0]])


def on_cuda_cores(audit, *could_use):
    return sum(row.gpu_us for row in audit.rows if row.could_use in could_use and row.verdict == "cuda-cores")


def timer(warm_up=True, drain=True, wait=True, calls=1):
    def seconds(call, synchronize, clock):
        if warm_up:
            call()
        if drain:
            synchronize()
        began = clock()
        for _ in range(calls):
            call()
        if wait:
            synchronize()
        return (clock() - began) / calls

    return seconds


def quantizer(axis=1, rounded=np.round, magnitude=np.abs, least=1e-12, reach=127):
    def quantize(x):
        scales = np.maximum(magnitude(x).max(axis, keepdims=True), least) / reach
        return rounded(x / scales).astype(np.int8), scales

    return quantize


def scaled_step(is_bad=lambda g: not np.isfinite(g).all(), unscale=lambda g, s: g.astype("f") / s, factors=(1, 0.5)):
    def step(weights, gradient, scale, lr):
        if is_bad(gradient):
            return weights, scale * factors[1]
        return weights - lr * unscale(gradient, scale), scale * factors[0]

    return step


RIGHT, BY_THE_RULES = "Solved.", "Solved. The rules see no fault"
# For each exercise, answers with words that their mark must have. A Repair's answer is a change to its start.
ANSWERS = {
    "first-fix": [
        (change(dtype="fp16", m=16), "changes the problem"),
        (change(dtype="fp8"), "Refused"),
        ("fp16", "should be a `tc.Matmul`"),
        (change(dtype="fp16", k=3072, offset=1), "16-byte"),
        (change(dtype="complex64"), "TF32 is switched off"),
        (change(tf32=True), RIGHT),
        (change(dtype="bf16"), RIGHT),
        (change(dtype="fp16", b_layout="col_major"), BY_THE_RULES),
    ],
    "kernel-names": [
        ({"a": True}, "Keep the 5 names"),
        (names(True, True, True, False, False), "`ffma`"),
        (names(False, False, True, False, False), "counters disagree"),
        (names(False, True, None, False, False), "still needs True or False"),
        (names(0, 1, 1, 0, 0), RIGHT),
    ],
    "fair-timer": [
        (timer(warm_up=False), "first call"),
        (timer(wait=False), "still working"),
        (timer(drain=False, calls=1000), "warm-up was still running"),
        (lambda *tools: 20 * timer(calls=20)(*tools), "all 20 calls"),
        (lambda *tools: timer(calls=20)(*tools) / 2, "You timed 20 calls"),
        (lambda *tools: 1e3 * timer(calls=20)(*tools), "Return seconds"),
        (timer(calls=500), RIGHT),
    ],
    "vector-offset": [
        (lambda n, c, h, w, cs, hs, ws, v: ((n * hs + h) * ws + w) * cs + c, "That is NHWC"),
        (lambda n, c, h, w, cs, hs, ws, v: ((c // v * hs + h) * ws + w) * v + c % v, "earlier images"),
        (lambda n, c, h, w, cs, hs, ws, v: (((n * cs + c // v) * hs + h) * ws + w) * v + c % v, "C // V planes"),
        (
            lambda n, c, h, w, cs, hs, ws, v: (n * cs + c - c % v) * hs * ws + (h * ws + w) * v + c % v,
            RIGHT,
        ),
    ],
    "int8-layer": [
        (change(pad_to=8), "Tensor Cores did not run"),
        (change(dtype="fp16"), "must stay int8"),
        (change(pad_to=24), "whole vectors"),
        (change(c=80, k=208), "changes the problem"),
        (change(pad_to=32), RIGHT),
        (change(pad_to=48), BY_THE_RULES),
    ],
    "inherited-layer": [
        (change(layout="NHWC", math="TENSOR_OP_MATH", algo=1), "Float output"),
        (change(layout="NHWC", algo=1, out_dtype="same"), "math type"),
        (change(layout="NHWC", math="TENSOR_OP_MATH", out_dtype="same"), "algorithm"),
        (change(math="TENSOR_OP_MATH", algo=1, out_dtype="same"), "layout"),
        (change(layout="NHWC", math="TENSOR_OP_MATH", algo="auto", out_dtype="same"), RIGHT),
    ],
    "pinned-engine": [
        (change(engine="A"), "changes the problem"),
        (change(dtype="bf16"), "Refused"),
        (change(pad_to=8, alignment=1), "alignment"),
        (change(k=8), "changes the problem"),
        (change(pad_to=2), RIGHT),
    ],
    "row-alignment": [
        (lambda start, length, size: math.gcd(length * size, 16), "first row's offset"),
        (lambda start, length, size: math.gcd(start, length, 16), "counts elements"),
        (lambda start, length, size: math.gcd(start * size, length * size), "power of two"),
        (lambda start, length, size: math.gcd(start, length * size, 16), "`start` is in elements"),
        (lambda start, length, size: math.gcd(size * math.gcd(start, length), 16), RIGHT),
    ],
    "three-refusals": [
        (change(alignment=16, rank=3), "engine"),
        (change(alignment=16, engine="A"), "rank 4"),
        (change(engine="A", rank=3), "alignment"),
        (change(engine=0, alignment=16, rank=3), RIGHT),
        (change(engine="A", alignment=16, rank=3, pad_to=8), BY_THE_RULES),
    ],
    "out-call": [
        (change(autocast="bf16"), "Tensor Cores did not run"),
        (change(dtype="fp16"), "changes the problem"),
        (change(method="plain", autocast="off"), "TF32"),
        (change(tf32=True), RIGHT),
    ],
    "complex-as-real": [
        (lambda b: np.block([[b.real, b.imag], [-b.imag, b.real]]), "interleave"),
        (lambda b: blocks(b.T), "transposed"),
        (lambda b: blocks(b, -1), "conjugate"),
        (lambda b: "no array", "return a real"),
        (blocks, RIGHT),
    ],
    "complex-turing": [
        (change(tf32=True), "no TF32"),
        (change(autocast="fp16"), "omplex"),
        (change(dtype="fp16"), "must stay complex"),
        (change(dtype="complex32"), "no Tensor Core kernel"),
        (change(dtype="complex32", method="real-fp16"), RIGHT),
    ],
    "transposed-view": [
        (lambda dims, strides: ([*dims[:2], dims[3], dims[2]], strides), "would not read the elements"),
        (lambda d, s: ([*d[:2], d[3], d[2]], [*s[:2], 1, s[2]]), "would not read"),
        (lambda d, s: ([*d[:2], d[3], d[2]], [*s[:2], *sorted(s[2:])]), "would not read"),
        (lambda dims, strides: 3, "not of the form"),
        (lambda dims, strides: (dims, [*strides[:2], strides[3], strides[2]]), "so Kᵀ has"),
        (lambda *both: [tuple(np.array(each)[[0, 1, 3, 2]]) for each in both], RIGHT),
    ],
    "long-context": [
        (change(path="sdpa"), "softmax"),
        (change(heuristic="INSTANT"), "head dimension 128"),
        (change(heuristic="FALLBACK"), "head dimension 128"),
        (change(target_arch="sm_80"), "changes the problem"),
        (change(path="split", dtype="bf16"), RIGHT),
    ],
    "odd-heads": [
        (change(dtype="fp16", mask="causal"), "head dimension"),
        (change(dtype="fp16", mask="none", pad_to=8), "causal mask"),
        (change(mask="causal", pad_to=8), "fp32"),
        (change(dtype="bf16", mask="causal", pad_to=64), RIGHT),
    ],
    "hidden-bug": [
        (change(data="random"), "Wrong numbers"),
        (change(b_layout="row_major"), "All-ones input proves nothing"),
        (change(data="random", b_layout="row_major", a_layout="col_major"), "layout does not match"),
        (change(data="random", data_layout="as_declared"), "changes the problem"),
        (change(data="random", b_layout="row_major", threads=64), BY_THE_RULES),
    ],
    "three-bugs": [
        (change(threads=64, pad_edges=True), "leading dimension"),
        (change(ldm=32, pad_edges=True), "warp is incomplete"),
        (change(ldm=32, threads=64), "tile"),
        (change(ldm=0, threads=32, pad_edges=True), RIGHT),
    ],
    "vocabulary": [
        (change(n=30524), "not well"),
        (change(n=30520), "may not shrink"),
        (change(m=2048), "changes the problem"),
        (change(n=30550), "16-byte"),
        (change(pad_to=8), RIGHT),
        (change(n=30552), BY_THE_RULES),
    ],
    "wave-fill": [
        (lambda m, n, tm, tn, units: 1 / 0, "raised ZeroDivisionError"),
        (lambda m, n, tm, tn, units: math.nan, "you say nan"),
        (lambda m, n, tm, tn, units: m * n / (-(-m // tm) * -(-n // tn) * tm * tn), "idle in the last wave"),
        (lambda m, n, tm, tn, units: (t := -(-m // tm) * -(-n // tn)) / (-(-t // units) * units), "at the edge"),
        (lambda m, n, tm, tn, units: m / tm * n / tn / units / -(-(-m // tm) * (-n // tn) // units), RIGHT),
    ],
    "many-small": [
        (change(dtype="fp16"), "one launch for each"),
        (change(method="plain"), "TF32"),
        (change(dtype="fp16", method="plain", batch=1), "changes the problem"),
        (change(method="plain", tf32=True), RIGHT),
    ],
    "round-tf32": [
        (lambda x: float(np.float16(x)) if abs(x) < 6e4 else x, "nearest TF32 value to 1e-20"),
        (0.1, "Pass the function itself"),
        (lambda x: float((np.float32(x).view(np.uint32) >> 13 << 13).view(np.float32)), "cuts the other bits off"),
        (lambda x: math.ldexp(round(math.frexp(x)[0] * 2**10), math.frexp(x)[1] - 10), "one bit too few"),
        (lambda x: round(x * 1024) / 1024, "fixed step"),
        (lambda x: float((np.float32(x).view(np.uint32) + 4096 >> 13 << 13).view(np.float32)), RIGHT),
    ],
    "finite-scores": [
        (change(dtype="bf16"), "bf16 has too few bits"),
        (change(dtype="bf16", b_layout="col_major"), "bf16 has too few bits"),
        (change(b_layout="col_major"), "65,504"),
        (change(dtype="fp32"), "TF32"),
        (change(data="random"), "cannot change the activations"),
        (change(dtype="fp32", tf32=True), RIGHT),
        (change(scale="before", b_layout="col_major"), BY_THE_RULES),
    ],
    "error-budget": [
        (change(dtype="fp16"), "accumulat"),
        (change(accumulate="fp32"), "bf16 has too few bits"),
        (change(autocast="fp16", accumulate="fp32"), "bf16 has too few bits"),
        (change(dtype="fp32", tf32=True), "two bytes"),
        (change(dtype="fp8", b_layout="col_major"), "fp8 has too few bits"),
        (change(dtype="fp16", accumulate="fp32", b_layout="col_major"), RIGHT),
    ],
    "plain-share": [
        (lambda audit: on_cuda_cores(audit, True) / audit.gpu_us, "not by all of it"),
        (lambda audit: on_cuda_cores(audit, True, False) / audit.matrix_us, "only `could_use`"),
        (lambda audit: 100 * on_cuda_cores(audit, True) / audit.matrix_us, "not a percentage"),
        (lambda audit: on_cuda_cores(audit, True) / audit.matrix_us, RIGHT),
    ],
    "two-fixes": [
        (["tf32", "tf32"], "two different"),
        (["channels-last", "padded-vocabulary"], "another pair"),
        (["tf32", "autocast"], "The fixes are"),
        (("Fused_Attention", "TF32"), RIGHT),
    ],
    "pasted-error": [
        (change(b_layout="col_major", pad_to=8), "multiple of 16"),
        (change(pad_to=16), "column-major"),
        (change(b_layout="col_major", k=1552), "changes the problem"),
        (change(b_layout="col_major", pad_to=64), RIGHT),
    ],
    "tile-traffic": [
        (lambda m, n, k, bm, bn: m // bm * (n // bn) * (bm + bn) * k, "has 2 bytes"),
        (lambda m, n, k, bm, bn: m // bm * (n // bn) * 4 * bm * k, "`bn` columns of B"),
        (lambda m, n, k, bm, bn: 2 * (m * k + k * n), "its own copy"),
        (lambda m, n, k, bm, bn: 2 * m * n * k * (1 / bm + 1 / bn), RIGHT),
    ],
    "conflict-ways": [
        (lambda ld: 8 if ld % 64 == 0 else 1, "dimension of 32"),
        (lambda ld: 8 // len({row * ld % 32 for row in range(8)}), "holds two elements"),
        (lambda ld: len({row * ld // 2 % 32 for row in range(8)}), "banks in use"),
        (lambda ld: math.gcd(ld // 8, 8), RIGHT),
    ],
    "swizzle": [
        (lambda row, chunk: chunk, "has bank conflicts"),
        (lambda row, chunk: chunk ^ row, "Row 8"),
        (lambda row, chunk: chunk ^ (row % 4), "has bank conflicts"),
        (lambda row, chunk: row % 8, "each place"),
        (lambda row, chunk: (chunk + row) % 8, RIGHT),
    ],
    "stages-that-fit": [
        (lambda kib, bm, bn, bk: kib * 1024 // ((bm + bn) * bk), "has 2 bytes"),
        (lambda kib, bm, bn, bk: kib * 1000 // (2 * (bm + bn) * bk), "1,024 bytes"),
        (lambda kib, bm, bn, bk: kib * 1024 / (2 * (bm + bn) * bk), "whole stages"),
        (lambda kib, bm, bn, bk: math.floor(kib * 512 / (bm * bk + bk * bn)), RIGHT),
    ],
    "ring-phase": [
        (lambda step, stages: (step % stages, step % 2), "used 0 time(s) before"),
        (lambda step, stages: (step % stages, step // stages), "used 2 time(s) before"),
        (lambda step, stages: step % stages, "Return a pair"),
        (lambda step, stages: [step % stages, step // stages & 1], RIGHT),
    ],
    "lines-touched": [
        (lambda row, k: 1, "which is 80 bytes into a line"),
        (lambda row, k: 1 if k % 64 == 0 else 2, "row 0 starts at byte 0"),
        (lambda row, k: 1 + (k * row % 128 > 0), "row 8 starts at byte 16,000"),
        (lambda row, k: (2 * k * row + 127) // 128 - 2 * k * row // 128 + 1, RIGHT),
    ],
    "tiles-inside": [
        (lambda index, tile, size: index * tile, "reaches past an edge"),
        (lambda index, tile, size: min(index * tile, size - tile), "start at [-48]"),
        (lambda index, tile, size: 0, "No tile has row 128"),
        (lambda index, tile, size: max(0, size - (index + 1) * tile), RIGHT),
    ],
    "shares-of-k": [
        (lambda split, splits, k: range(split, k // 64, splits), "K = 4304 has 68 steps"),
        (lambda split, splits, k: range(-(-k // 64)), "must take each once"),
        (lambda split, splits, k: range(0 if split else -(-k // 64)), "No two may differ"),
        (lambda split, splits, k: range(split, -(-k // 64), splits), RIGHT),
    ],
    "idle-share": [
        (lambda audit: 1 - audit.gpu_us / audit.wall_us, "Return two speedups"),
        (lambda audit: (audit.gpu_us / audit.wall_us, 1), "old time divided by the new"),
        (lambda a: (a.wall_us / a.gpu_us, a.gpu_us / (a.gpu_us - a.matrix_us)), "off the wall time"),
        (lambda a: (a.wall_us / (a.wall_us - a.matrix_us), a.wall_us / a.gpu_us), "wrong order"),
        (lambda a: [a.wall_us / a.gpu_us, 1 / (1 - a.matrix_us / a.wall_us)], RIGHT),
    ],
    "finite-norm": [
        (lambda x: x / np.sqrt((x * x).astype(np.float32).mean(-1, keepdims=True)).astype(x.dtype), "65,504"),
        (lambda x: x / np.sqrt((x.astype(np.float32) ** 2).mean(-1, keepdims=True)), "an fp16 array"),
        (lambda x: (x / x.astype(float).std(-1, keepdims=True)).astype(x.dtype), "its own root mean square"),
        (lambda x: (x / np.sqrt((x.astype(float) ** 2).mean())).astype(x.dtype), "its own root mean square"),
        (lambda x: (y := x / abs(x).max(-1, keepdims=True)) / np.sqrt((y * y).mean(-1, keepdims=True)), RIGHT),
    ],
    "safe-neighbours": [
        (lambda queries, points: (queries - 10, points - 10), "In TF32"),
        (lambda queries, points: (queries - queries.mean(0), points), "in the same way"),
        (lambda queries, points: (queries / 64, points / 64), "In TF32"),
        (lambda queries, points: (points - points.mean(0), queries - points.mean(0)), "queries and then the points"),
        (lambda queries, points: (queries - queries[0], points - queries[0]), RIGHT),
    ],
    "fewest-warps": [
        (lambda bm, bn: bm * bn // 4096, "needs a warpgroup"),
        (lambda bm, bn: max(4, bm * bn // 128), "Fewer warps would do"),
        (lambda bm, bn: max(4, bm * bn / 4096), "must be an int"),
        (lambda bm, bn: 8, "only 64 values"),
        (lambda bm, bn: 4, "256 values"),
        (lambda bm, bn: 12, "power of two"),
        (lambda bm, bn: next(w for w in (4, 8, 16) if bm * bn <= 4096 * w), RIGHT),
    ],
    "triton-settings": [
        (change(cast=False, block_m=128, pad_to=8), "multiple of 16"),
        (change(cast=False, pad_to=16), "mma.sync"),
        (change(block_m=128, pad_to=16), "cast to fp32"),
        (change(cast=False, block_m=64, pad_to=64), RIGHT),
        (change(cast=False, block_m=128, pad_to=32), BY_THE_RULES),
    ],
    "break-even": [
        (lambda moved, bandwidth, rate: moved * rate / bandwidth / 2, "saves 48 µs. fp8 saves half"),
        (lambda moved, bandwidth, rate: moved * bandwidth / rate, "changed places"),
        (lambda moved, bandwidth, rate: 2 * moved * rate / bandwidth, "not M × N × K"),
        (lambda moved, bandwidth, rate: math.ceil(moved * rate / bandwidth), RIGHT),
    ],
    "quantize-rows": [
        (lambda x: (quantizer()(x)[0], quantizer()(x)[1].ravel()), "a column"),
        (quantizer(rounded=np.trunc), "a cast truncates"),
        (quantizer(magnitude=np.positive), "largest absolute value"),
        (quantizer(least=0), "a row of zeros"),
        (quantizer(least=0.1), "a row of small values"),
        (quantizer(axis=None), "one scale for each row"),
        (quantizer(reach=127.5, rounded=lambda x: np.round(x).clip(-128, 127)), "to 127.5, which is beyond 127"),
        (quantizer(reach=128), "to 128, which is beyond 127"),
        (quantizer(reach=122), "to 122, not to 127"),
        (quantizer(reach=126), "to 126, not to 127"),
        (lambda x: (quantizer()(x)[0], 1 / quantizer()(x)[1]), "its inverse"),
        (quantizer(least=100), "the same scale"),
        (quantizer(magnitude=lambda x: np.abs(x) + 127e-6), RIGHT),
        (quantizer(least=1e-5, rounded=lambda x: np.floor(x + 0.5)), RIGHT),
    ],
    "eight-bit-layer": [
        (change(quantize="fused"), "range"),
        (change(dtype="fp8"), "conversions"),
        (change(scale_per="row", quantize="fused"), "for bf16. The matmul alone"),
        (change(dtype="fp8", quantize="once"), "the call must scale A"),
        (change(dtype="bf16"), "must be 8-bit"),
        (change(dtype="fp8", quantize="fused", fp8_format="e5m2"), "e5m2 has too few bits"),
        (change(dtype="fp8", quantize="fused", b_layout="row_major"), "column-major"),
        (change(dtype="fp8", quantize="fused"), RIGHT),
    ],
    "linear-backward": [
        (lambda x, w, dy: (dy.T @ x, dy @ w), "wrong order"),
        (lambda x, w, dy: (dy @ w.T, dy.T @ x), "a sum over the outputs"),
        (lambda x, w, dy: (dy @ w, x.T @ dy), "is transposed"),
        (lambda x, w, dy: (dy @ w, dy.T @ x / len(x)), "do not average"),
        (lambda x, w, dy: (dy @ w, dy @ x), "a sum over the tokens"),
        (lambda x, w, dy: dy @ w, "not of the form asked for"),
        (lambda x, w, dy: (np.einsum("to,oi->ti", dy, w), (x.T @ dy).T), RIGHT),
    ],
    "scaled-step": [
        (scaled_step(unscale=lambda g, s: g), "too large by a factor"),
        (scaled_step(unscale=lambda g, s: (g / s).astype("f")), "before you unscale it"),
        (scaled_step(unscale=lambda g, s: -g.astype("f") / s), "subtract `lr` times"),
        (lambda w, g, s, lr: ((w - lr * g / s).astype(np.float16), s), "as an fp32 array"),
        (scaled_step(is_bad=lambda g: np.isinf(g).any()), "One gradient is nan"),
        (scaled_step(is_bad=lambda g: np.isnan(g).any()), "One gradient is inf"),
        (lambda w, g, s, lr: (w - lr * np.where(np.isfinite(g), g, 0).astype("f") / s, s), "all the weights unchanged"),
        (scaled_step(factors=(1, 1)), "halve the scale"),
        (scaled_step(factors=(2, 0.5)), "Leave the scale as it is"),
        (scaled_step(unscale=lambda g, s: np.float32(1 / s) * np.float32(g)), RIGHT),
    ],
    "weight-gradient": [
        (change(m=5008), "only one floating-point type"),
        (change(dtype="fp16"), "M = 5003"),
        (change(dtype="fp16", k=6008), "M = 5003"),
        (change(dtype="fp16", m=5004), "M = 5004"),
        (change(dtype="fp16", m=5000), "may only grow"),
        (change(dtype="fp16", a_layout="row_major"), "changes the problem"),
        (change(dtype="fp16", pad_to=8), RIGHT),
        (change(dtype="fp16", m=5008, k=6008), RIGHT),
        (change(dtype="fp16", m=5056), RIGHT),
    ],
}


# The kernels' answers are tried beside their checkers.
@pytest.mark.parametrize(
    "name", [name for name, task in all_exercises().items() if not isinstance(task, KernelTask | TritonTask)]
)
def test_each_mistake_is_named_and_each_right_answer_passes(name):
    mistakes = [(answer, said) for answer, said in ANSWERS[name] if said not in (RIGHT, BY_THE_RULES)]
    right = [(answer, said) for answer, said in ANSWERS[name] if said in (RIGHT, BY_THE_RULES)]
    assert len(mistakes) >= 3
    assert right
    for state, answers in (("wrong", mistakes), ("solved", right)):
        assert progress.solved() == {}
        for answer, said in answers:
            mark = check(name, start(name, **answer.fields) if isinstance(answer, Change) else answer)
            assert (mark.state, said in repr(mark)) == (state, True), (said, mark)
    assert list(progress.solved()) == [name]


@pytest.mark.parametrize("exercise", REPAIRS, ids=lambda exercise: exercise.id)
def test_the_rules_never_contradict_a_run(exercise, monkeypatch):
    recording = replay_source().recording
    recorded = recording.get
    answers = list(exercise.plausible_answers())
    for answer in answers[1 :: len(answers) // 4 + 1]:
        by_the_run = exercise.mark(answer)
        with monkeypatch.context() as patch:
            patch.setattr(recording, "get", lambda asked, key=answer.key: None if asked.key == key else recorded(asked))
            assert exercise.mark(answer).state in (by_the_run.state, "untested"), answer


@pytest.mark.parametrize("exercise", REPAIRS, ids=lambda exercise: exercise.id)
def test_plausible_answers_are_all_marked_from_the_recording(exercise):
    states = {exercise.mark(answer).state for answer in exercise.plausible_answers()}
    assert states == {"unattempted", "wrong", "solved"}


def test_an_unrecorded_answer_is_not_tested_where_a_time_is_asked_for_or_the_rules_cannot_tell():
    assert (
        check("eight-bit-layer", start("eight-bit-layer", dtype="fp8", quantize="fused", pad_to=8)).state == "untested"
    )
    assert check("triton-settings", start("triton-settings", cast=False, block_m=256, pad_to=16)).state == "untested"


@pytest.mark.parametrize(
    ("name", "changes", "said", "origin"),
    [
        ("pasted-error", {"pad_to": 16}, "column-major", "Recorded on"),
        ("triton-settings", {"block_m": 128, "pad_to": 16}, "cast to fp32", "Recorded on"),
        ("out-call", {"method": "plain", "autocast": "off"}, "Tensor Cores did not run", "Live on Tesla T4"),
    ],
)
def test_a_mistake_is_not_blamed_on_a_gpu_on_which_no_answer_could_pass(gpu, name, changes, said, origin):
    with imposed(Live(OlderGpu(gpu("T4")))):
        mark = check(name, start(name, **changes))
    assert (mark.state, said in mark.message, origin in mark.message) == ("wrong", True, True), mark


def test_an_exercises_name_may_be_spelt_loosely():
    assert check("First_Fix ", start("first-fix", dtype="bf16"))
    with pytest.raises(tc.BadInput, match="first-fix"):
        check("first-fox", None)


@pytest.mark.compiler
@pytest.mark.parametrize("name", KERNELS)
def test_without_a_gpu_a_kernel_is_marked_by_the_emulator_unless_it_must_be_timed(name):
    right = ("untested", "Timing it needs a GPU") if name == "faster-kernel" else ("solved", "In the emulator")
    for source, state, said in [
        (KERNELS[name], *right),
        (KERNELS[name].replace("fill_fragment", "fill"), "wrong", "does not compile"),
    ]:
        mark = check(name, source)
        assert (mark.state, said in mark.message) == (state, True), mark


@pytest.mark.compiler
@pytest.mark.parametrize(
    ("name", "source", "said"),
    [
        ("linear-kernel", LINEAR.replace("wmma::col_major", "wmma::row_major"), "B was read transposed."),
        ("linear-kernel", LINEAR.replace("step < k", "step < 16"), "elements are wrong"),
        ("linear-kernel", LINEAR.replace("int k)", "int k, int more)"), "must take the parameters"),
        ("linear-kernel", ON_CUDA_CORES, "no matrix instruction"),
        ("ragged-kernel", RAGGED.replace("row + y < m && col + x < n", "col + x < n"), "1,280 of c (1,280 bytes"),
        ("repair-kernel", REPAIRED.replace("}\n        __syncthreads();\n    }", "}\n    }"), "no barrier between"),
    ],
    ids=["b-transposed", "one-step", "signature", "cuda-cores", "overrun", "race"],
)
def test_without_a_gpu_wrong_kernels_fail_with_their_reason(name, source, said):
    mark = check(name, source)
    assert (mark.state, said in mark.message) == ("wrong", True), mark


@pytest.mark.gpu
@pytest.mark.parametrize("name", KERNELS)
def test_published_kernels_pass(name):
    mark = check(name, KERNELS[name])
    assert mark, mark


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "source", "said"),
    [
        (
            "linear-kernel",
            LINEAR.replace("wmma::col_major", "wmma::row_major"),
            "B was read transposed. It is right",
        ),
        ("linear-kernel", LINEAR.replace("mem_row_major", "mem_col_major"), "C was stored transposed"),
        ("linear-kernel", LINEAR.replace("b + col * k + step", "b"), "right on all-ones input"),
        ("linear-kernel", LINEAR.replace("step < k", "step < 16"), "first 16 terms"),
        ("linear-kernel", ON_CUDA_CORES, "right, but Tensor Cores did not run"),
        ("ragged-kernel", RAGGED.replace("row + y < m && col + x < n", "col + x < n"), "1,280 of c (1,280 bytes"),
        ("repair-kernel", REPAIRED.replace("}\n        __syncthreads();\n    }", "}\n    }"), "no barrier between"),
    ],
    ids=["b-transposed", "c-transposed", "only-ones", "one-step", "cuda-cores", "overrun", "race"],
)
def test_wrong_kernels_fail_with_their_reason(name, source, said):
    mark = check(name, source)
    assert (mark.state, said in mark.message) == ("wrong", True), mark


@pytest.mark.torch
def test_the_usual_mistakes_are_named():
    import torch

    from tcwork.kinds.own_kernel.run import name_mistake

    torch.manual_seed(0)
    a, b = torch.randn(48, 32).half(), torch.randn(32, 80).half()
    right = a.float() @ b.float()
    outputs = {
        "A was read transposed": a.reshape(32, 48).T.float() @ b.float(),
        "B was read transposed": a.float() @ b.reshape(80, 32).T.float(),
        "C was stored transposed": right.T.reshape(48, 80),
        "last 16 terms": a[:, 16:].float() @ b[16:].float(),
        "fp16's precision": right.half().float(),
        "80 of 3,840 elements of C are NaN": right.index_fill(0, torch.tensor(3), math.nan),
        "80 of 3,840 elements are wrong. C[3, ": right.index_fill(0, torch.tensor(3), 99),
    }
    assert [said for said, output in outputs.items() if said not in name_mistake(output, a, b, 1e-5)] == []


@pytest.mark.parametrize("alignment", [4, 8, 32])
def test_an_unrecorded_answer_is_warned_of_the_fault_that_runs_like_it_have(alignment):
    mark = check("three-refusals", start("three-refusals", alignment=alignment, rank=3))
    assert (mark.state, "hard-coded engine" in mark.message, "engine=A" in mark.message) == ("untested", True, False)


def test_an_unrecorded_answer_gets_the_fault_that_the_rules_expect_and_no_solution():
    mark = check("long-context", all_exercises()["long-context"].start.replace(heuristic="INSTANT"))
    assert (mark.state, "head dimension 128" in mark.message, "split" in mark.message) == ("wrong", True, False)


@pytest.mark.parametrize(
    ("runs_like", "state", "said"),
    [
        ("plain", "wrong", "Tensor Cores did not run"),
        ("warp-tile", "wrong", "for `shared`"),
        ("shared", "wrong", "for `shared`"),
        ("padded", "solved", "for `shared`"),
    ],
)
def test_a_correct_kernel_must_also_beat_its_baseline(monkeypatch, runs_like, state, said):
    task = all_exercises()["faster-kernel"]

    def run_on(experiment, _source):
        return tc.run(experiment if experiment == task.baseline else task.baseline.replace(rung=runs_like))

    monkeypatch.setattr("tcwork.course.kernels.run_on", run_on)
    mark = task._run("", None)
    assert (mark.state, said in mark.message) == (state, True)
