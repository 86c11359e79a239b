"""Printed lines must be right in training, on a T4, under DataParallel, and after saving and loading."""

import copy
import io
import json
from types import SimpleNamespace

import pytest

import tcwork as tc
from tests.support.traces import FAST, NARROW, RELU, SGEMM, mm, op, trace

try:
    import torch
    import torch.nn.functional as F

    from tcwork.auditing.capture.callers import Callers
    from tcwork.cuda.flags import keeping_flags
    from tcwork.tuning.suggestions import _calls_by_edit
    from tcwork.tuning.survey import survey
    from tests.support.scripts import script, use
    from tests.support.tuning import H100, charge, tune
except ImportError:
    pass  # the marks skip these tests, with the reason


def backward(*inside):
    return op("autograd::engine::evaluate_function: MmBackward0", *inside)


def on_a_t4(*items):
    content = json.loads(trace(*items))
    content["deviceProperties"] = [{"id": 0, "name": "Tesla T4", "computeMajor": 7, "computeMinor": 5}]
    return tc.audit(json.dumps(content).encode())


def test_fp16_training_gets_the_scaler_and_no_promise_that_tuning_does_it():
    product = mm(SGEMM, dtype="float")
    training, inference = on_a_t4(product, backward(product)), on_a_t4(product)
    assert "scaler.scale(loss).backward()" in training.findings[0].line
    assert ("tc.tune" in str(training), "tc.tune" in str(inference)) == (False, True)


def test_half_is_never_advised_for_training():
    thin = mm(SGEMM, m=1, dtype="float", us=25)
    complex_product = mm("void cf32cf32_ffma_gemm()", dtype="c10::complex<float>")
    for item in (thin, complex_product):
        assert "half()" in str(on_a_t4(item)) + str(tc.audit(trace(item, gpu_name="H100")))
        assert "half()" not in str(on_a_t4(item, backward())) + str(tc.audit(trace(item, backward(), gpu_name="H100")))


def test_a_trifle_gets_no_line():
    odd = mm(NARROW, n=1001, us=100)
    (alone,), (beside,) = (tc.audit(trace(odd, *more), measure=False).findings for more in ([], [mm(FAST, us=50_000)]))
    assert (bool(alone.line), beside.line) == (True, "")
    report = str(tc.audit(trace(odd, mm(FAST, us=50_000)), measure=False))
    assert ("too little to be worth" in " ".join(report.split()), "tc.tune" in report) == (True, False)
    assert tc.explain(trace(odd, mm(FAST, us=50_000))).findings[0].line == ""


@pytest.mark.parametrize("synchronizes", [False, True])
def test_a_value_that_is_read_on_the_host_is_no_sync(synchronizes):
    content = json.loads(trace(*[op("aten::relu", (RELU, 2))] * 100, op("aten::_local_scalar_dense")))
    (reading,) = (event for event in content["traceEvents"] if "scalar" in event["name"])
    start = reading["ts"] + (reading["dur"] / 2 if synchronizes else 1e6)
    sync = {
        "cat": "cuda_runtime",
        "name": "cudaStreamSynchronize",
        "ts": start,
        "dur": 0,
        "args": {"correlation": 9999},
    }
    content["traceEvents"].append(reading | sync)
    assert ("waits for the GPU" in tc.audit(json.dumps(content).encode()).findings[0].example.detail) == synchronizes


ATTENTIONS = {
    "a float triangle": "(q @ k.mT / 8).masked_fill(keep == 0, -torch.inf).softmax(-1) @ v",
    "where, unscaled": "torch.where(keep.bool(), q @ k.mT, -torch.inf).softmax(-1) @ v",
    "a bias": "(q @ k.mT + bias).softmax(-1) @ v",
    "both": "(q @ k.mT / 8 + bias).masked_fill(keep == 0, -torch.inf).softmax(-1) @ v",
    "neither": "(q @ k.mT * 0.125).softmax(-1) @ v",
}


@pytest.mark.torch
@pytest.mark.parametrize("written", ATTENTIONS.values(), ids=ATTENTIONS)
def test_the_fused_call_computes_what_the_written_one_does(written):
    names = dict(zip("qkv", torch.randn(3, 2, 4, 16, 64), strict=True))
    names |= {"torch": torch, "F": F, "keep": torch.ones(16, 16).tril(), "bias": torch.randn(16, 16)}
    names["self"] = SimpleNamespace(training=False)
    (calls,) = _calls_by_edit(survey(lambda: eval(written, names), Callers(), "cpu", checks_values=False), H100)
    exec(calls[0].change.line, names)
    torch.testing.assert_close(names["out"], eval(written, names), atol=1e-4, rtol=1e-4)


MODELS = {
    "PyTorch's class": "model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(128, 30))",
    "the user's class": """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(8, 8, 3), nn.Linear(128, 30)
    def forward(self, x):
        return self.head(self.conv(x).flatten(1))
model = Net()
""",
}
STEP = """
x, other = torch.randn(4, 8, 6, 6), copy.deepcopy(model)
def step():
    model(x).square().mean().backward()
"""


@pytest.fixture(params=MODELS.values(), ids=MODELS)
def pasted(request):
    """A script's variables after pasting the lines for channels_last, autocast and padding."""
    names = script(request.param + STEP)
    charge(names["model"], names["clock"], plain=20, channels_last=12, bf16=8, bf16_and_channels_last=4, padded=1)
    with keeping_flags():
        tuning = use("tune", names)
    assert {change.id for change in tuning.changes} == {"channels-last", "autocast-bf16", "pad-30"}
    names = script(request.param + STEP)
    exec(tuning.code, names)
    return SimpleNamespace(**names)


@pytest.mark.torch
def test_the_lines_follow_the_model_into_replicas_copies_and_pickles_and_no_other_model(pasted):
    model, x, saved = pasted.model, pasted.x, io.BytesIO()
    expected, plain = model(x), pasted.other(x)
    assert (expected.dtype, torch.equal(expected, plain)) == (torch.float32, False)
    assert not torch.equal(plain, plain.bfloat16().float())

    torch.save(model, saved)
    replica = model._replicate_for_data_parallel()
    replica._modules = copy.deepcopy(model._modules)  # as `replicate` gives it layers of its own
    twins = [replica, copy.deepcopy(model), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)]
    for weight in model.parameters():
        weight.data.zero_()
    assert all(torch.equal(twin(x), expected) for twin in twins)
    unmarked = torch.nn.Conv2d(8, 8, 3)
    (seen,) = survey(lambda: unmarked(x), Callers(), "cpu", checks_values=False).log
    assert seen.place.source.startswith("test_safe_advice.py")


@pytest.mark.hugging_face
def test_the_weights_can_still_be_saved_and_averaged_through_their_state_dict(pasted, tmp_path):
    from safetensors.torch import load_file, save_file

    save_file(pasted.model.state_dict(), tmp_path / "model.safetensors")
    pasted.other.load_state_dict(load_file(tmp_path / "model.safetensors"))
    for tensor in pasted.model.state_dict().values():
        tensor.zero_()
    assert not any(weight.any() for weight in pasted.model.parameters())


@pytest.mark.hugging_face
def test_a_hugging_face_model_keeps_its_signature_its_name_and_its_hidden_states(tmp_path):
    source = """
import inspect
from transformers import BertConfig, BertModel
model = BertModel(BertConfig(hidden_size=48, num_hidden_layers=1, intermediate_size=64, vocab_size=64)).eval()
tokens = torch.randint(64, (2, 8))
def step(): return model(tokens).last_hidden_state.detach()
"""
    names = script(source)
    model, forward = charge(names["model"], names["clock"], plain=20, bf16=5), names["BertModel"].forward
    try:
        exec(use("tune", names).code, names)
        output = model(names["tokens"], output_hidden_states=True)
        model.save_pretrained(tmp_path)
        assert "attention_mask" in names["inspect"].signature(model.forward).parameters
    finally:
        names["BertModel"].forward = forward
    assert (model.uses_autocast_bf16, len(output.hidden_states), output.pooler_output.dtype) == (True, 2, torch.float32)
    assert model.config.architectures == ["BertModel"]


@pytest.mark.torch
def test_a_tuning_that_tried_nothing_says_so():
    names = script(MODELS["PyTorch's class"] + STEP)
    charge(names["model"], names["clock"], plain=500)
    report = " ".join(str(tune(names["step"], names["clock"], budget_s=8)).split())
    assert report.startswith("No change was tried, so tcwork cannot tell")
    assert "Not tried: channels_last; TF32; Autocast to bf16." in report
