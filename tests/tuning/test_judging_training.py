"""A narrower type is judged by what training depends on, and a model in 16 bits by its own rounding noise."""

import contextlib
import dataclasses

import pytest

try:
    import torch
    import torch.nn.functional as F
    from torch import nn

    from tcwork.auditing.undo.side_effects import call_as_a_trial, guarding
    from tcwork.tuning.training import on_half_of_the_batch
    from tests.support.tuning import Clock, charge, ids, tune
except ImportError:
    pass  # the mark skips these tests, with the reason

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("seed_and_flags")]


def classifier(clock, depth, tail=()):
    """With batch norm, and untrained, it amplifies every rounding error, as a ResNet does."""
    layers = [layer for _ in range(depth) for layer in (nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU())]
    return nn.Sequential(*layers, charge(nn.Linear(32, 8), clock, plain=200, bf16=100, fp16=100), *tail)


def training(net, batches=None):
    optimizer = torch.optim.SGD(net.parameters(), 0.01, fused=True)
    batches = batches or [(torch.randn(256, 32), torch.randint(8, (256,)))]

    def step():
        logits = net(batches[0][0])
        optimizer.zero_grad()
        F.cross_entropy(logits, batches[0][1]).backward()
        optimizer.step()
        return logits.argmax(1)

    return step


def bf16_trial(tuning):
    return next(trial for trial in (*tuning.changes, *tuning.rejected) if trial.id == "autocast-bf16")


@pytest.mark.parametrize(("depth", "said"), [(3, "another batch by about 1."), (16, "A trace of noise")])
def test_bf16_is_kept_for_a_network_whose_gradients_it_moves_far(depth, said):
    clock = Clock()
    tuning = tune(training(classifier(clock, depth)), clock)
    assert ids(tuning.changes) == ["autocast-bf16"]
    assert bf16_trial(tuning).difference > 0.03
    assert said in bf16_trial(tuning).reason


def test_a_tighter_tolerance_is_obeyed_and_the_rejected_lines_are_shown():
    clock = Clock()
    tuning = tune(training(classifier(clock, 3)), clock, tolerance=0.02)
    assert (tuning.changes, bf16_trial(tuning).is_inexact) == ([], True)
    assert "Rejected, although 2.00× faster: Autocast to bf16." in str(tuning)
    assert "autocast_to_bf16)" in str(tuning)


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (lambda x, _: 2 * x - x.detach(), "moves the gradients by 1,"),
        (lambda x, _: 4 * x, "changes the loss"),
        (lambda x, calls: x * (4 if calls > 1 else 1), "In a run of 5 steps"),
        (lambda x, _: x / 0, "inf or NaN"),
    ],
    ids=["gradient", "loss", "later", "overflow"],
)
def test_bf16_is_rejected_where_it_would_train_otherwise(fault, said):
    class Faulty(nn.Module):
        def forward(self, x):
            return fault(x, int(net[1].num_batches_tracked) - 1) if x.dtype == torch.bfloat16 else x

    clock = Clock()
    net = classifier(clock, 3, [Faulty()])
    tuning = tune(training(net), clock)
    assert tuning.changes == []
    assert said in bf16_trial(tuning).reason


@pytest.mark.parametrize(("change", "moves_by"), [(0, "1."), (0.01, "0.")])
def test_real_batches_are_used_where_they_differ(change, moves_by):
    def use_batch(number):
        used.append(number)
        batches[0] = (x + change * number * noise, labels)

    clock, used, (x, noise), labels = Clock(), [], torch.randn(2, 256, 32), torch.randint(8, (256,))
    batches = [(x, labels)]
    tuning = tune(training(classifier(clock, 3), batches), clock, use_batch=use_batch)
    assert used[:2] == [1, 0]
    assert f"another batch by about {moves_by}" in bf16_trial(tuning).reason


def test_half_of_a_batch_gives_the_gradient_of_every_other_sample():
    net, x = nn.Linear(8, 8), torch.randn(16, 8)
    with guarding(), on_half_of_the_batch():
        call_as_a_trial(lambda: (net(x).square().mean() / 4 + net(x).abs().mean()).backward())
    (expected,) = torch.autograd.grad(net(x[::2]).square().mean() / 4 + net(x[::2]).abs().mean(), net.weight)
    torch.testing.assert_close(net.weight.grad, expected)


def test_a_trained_pinn_stays_in_fp32():
    def step():
        x = points.clone().requires_grad_()
        (slope,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
        optimizer.zero_grad()
        F.mse_loss(slope, points.cos()).backward()
        optimizer.step()

    clock, points = Clock(), torch.rand(128, 1) * 6 - 3
    net = charge(nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1)), clock, plain=200, bf16=100)
    optimizer = torch.optim.Adam(net.parameters(), 0.01, fused=True)
    for _ in range(200):
        step()
    tuning = tune(step, clock)
    assert (tuning.changes, bf16_trial(tuning).is_inexact) == ([], True)


LOSSES = {
    "stock": lambda predicted, targets: nn.MSELoss()(predicted, targets),
    "l1": lambda predicted, targets: F.l1_loss(predicted[:, 0], targets[:, 0]),
    "own": lambda predicted, targets: ((targets - predicted) ** 2).mean(),
    "scaled back": lambda predicted, targets: F.mse_loss(predicted * 10 + 1013, targets),
}


@pytest.mark.parametrize(
    ("loss", "offset", "is_kept"),
    [
        ("stock", 1013, False),
        ("l1", 1013, False),
        ("own", 1013, False),
        ("stock", 20, True),
        ("scaled back", 1013, True),
    ],
)
def test_bf16_is_rejected_where_it_could_never_fit_the_targets(loss, offset, is_kept):
    def step():
        optimizer.zero_grad()
        LOSSES[loss](net(x), offset + 10 * x[:, :8]).backward()
        optimizer.step()

    clock, x = Clock(), torch.randn(256, 32)
    net = charge(nn.Sequential(nn.Linear(32, 8)), clock, plain=200, bf16=100)
    optimizer = torch.optim.SGD(net.parameters(), 0.01, fused=True)
    tuning = tune(step, clock)
    assert ids(tuning.changes) == ["autocast-bf16"] * is_kept
    assert ("of their spread. Predict standardized values" in str(tuning)) != is_kept


@pytest.mark.parametrize(("inside", "outside", "is_kept"), [(100, 0, False), (0, 100, True)])
def test_bf16_is_rejected_where_an_offset_hides_what_it_does_to_predictions(inside, outside, is_kept):
    clock, x = Clock(), torch.randn(256, 32)
    net = charge(nn.Sequential(nn.Linear(32, 8)), clock, plain=200, bf16=100).requires_grad_(False)
    net[0].bias += inside
    assert ids(tune(lambda: net(x) + outside, clock).changes) == ["autocast-bf16"] * is_kept


def rows_with(feature):
    return torch.cat([torch.randn(256, 31), feature[:, None]], 1)


FEATURES = {
    "a latitude": lambda: 37.7 + 0.05 * torch.randn(256),
    "a timestamp": lambda: 1.7e9 + 86400 * torch.rand(256),
    "an age": lambda: 40 + 12 * torch.randn(256),
    "a constant": lambda: torch.full((256,), 37.7),
    "a pixel that is nearly always black": lambda: torch.full((256,), -0.4242).index_fill(0, torch.tensor(7), -0.41),
    "a small integer": lambda: torch.randint(200, 204, (256,)).float(),
}


def tune_a_table(feature, *first_layers):
    clock = Clock()
    last = charge(nn.Linear(32, 8), clock, plain=200, tf32=150, bf16=100)
    net = nn.Sequential(*first_layers, nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU(), last)
    return tune(training(net, [(rows_with(FEATURES[feature]()), torch.randint(8, (256,)))]), clock)


@pytest.mark.parametrize("feature", list(FEATURES)[:2])
def test_no_narrower_type_is_advised_that_would_blur_an_input_feature(feature):
    tuning = tune_a_table(feature)
    assert (tuning.changes, ids(trial for trial in tuning.rejected if trial.is_inexact)) == (
        [],
        ["tf32", "autocast-bf16"],
    )
    assert all("Standardize the inputs." in trial.reason for trial in tuning.rejected if trial.is_inexact)
    assert "autocast-bf16" in ids(tune_a_table(feature, nn.BatchNorm1d(32)).changes)


@pytest.mark.parametrize("feature", list(FEATURES)[2:])
def test_a_feature_that_16_bits_can_hold_is_no_obstacle(feature):
    assert "autocast-bf16" in ids(tune_a_table(feature).changes)


@pytest.mark.parametrize("feature", ["a latitude", "an age", None])
def test_what_a_step_passes_from_one_model_to_the_next_is_an_input_only_beside_raw_data(feature):
    def forward(tokens):
        pooled = encoder(tokens).mean(1)  # which hardly varies between long sequences
        return head(torch.cat([pooled, raw], 1).view(256, -1) if feature else pooled)

    clock, encoder = Clock(), nn.Embedding(2, 32)
    encoder.weight.data = 3 + 0.02 * encoder.weight.data if feature is None else encoder.weight.data
    head = nn.Sequential(charge(nn.Linear(33 if feature else 32, 8), clock, plain=200, bf16=100))
    raw, forward.parameters = feature and FEATURES[feature]()[:, None], head.parameters
    tuning = tune(training(forward, [(torch.randint(2, (256, 4)), torch.randint(8, (256,)))]), clock)
    assert ("Standardize the inputs." in bf16_trial(tuning).reason) == (feature == "a latitude")


def test_a_feature_is_found_in_a_dict_and_beside_an_embedding():
    class Table(nn.Sequential):
        def forward(self, batch):
            return self[1](torch.cat([self[0](batch["city"]), batch["numbers"]], 1))

    clock = Clock()
    net = Table(nn.Embedding(9, 8), charge(nn.Linear(40, 8), clock, plain=200, bf16=100))
    batch = {"city": torch.randint(9, (256,)), "numbers": rows_with(FEATURES["a latitude"]())}
    tuning = tune(training(net, [(batch, torch.randint(8, (256,)))]), clock)
    assert (tuning.changes, "so close around 37.7" in " ".join(str(tuning).split())) == ([], True)


@pytest.mark.parametrize("is_autocast_off", [False, True])
def test_bf16_is_rejected_where_it_would_confuse_the_positions_of_a_rotary_embedding(is_autocast_off):
    class Rotary(nn.Module):
        def forward(self, x):
            with torch.autocast("cpu", enabled=False) if is_autocast_off else contextlib.nullcontext():
                angles = torch.arange(256.0)[:, None] @ 0.7 ** torch.arange(32.0)[None] * 8
            return x + 0.01 * angles.float().cos()

    clock = Clock()
    tuning = tune(training(nn.Sequential(Rotary(), charge(nn.Linear(32, 8), clock, plain=200, bf16=100))), clock)
    assert ids(tuning.changes) == ["autocast-bf16"] * is_autocast_off
    assert ("angles up to 2,040" in " ".join(str(tuning).split())) != is_autocast_off


def test_without_bf16_fp16_is_tried_with_a_loss_scale(gpu):
    def step():
        optimizer.zero_grad()
        for half in x.chunk(2):
            (net(half).square().mean() * 1e-6).backward()  # unscaled, its gradients vanish in fp16
        optimizer.step()

    clock, x = Clock(), torch.randn(64, 32)
    net = charge(nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 8)), clock, plain=50, fp16=20)
    optimizer = torch.optim.SGD(net.parameters(), 0.01, fused=True)
    tuning = tune(step, clock, gpu("T4"))
    (edit,) = tuning.suggestions
    assert (tuning.changes, edit.id, edit.saved_us) == ([], "autocast-fp16", pytest.approx(120e3))
    assert "GradScaler" in edit.line


@dataclasses.dataclass(frozen=True)
class Answer:
    mean: object
    rest: object


def test_outputs_in_containers_come_back_in_fp32():
    class Model(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return Answer(y, ({"probability": y.sigmoid()}, None))

    clock, x = Clock(), torch.rand(16, 32)
    net = Model(32, 32)

    def step():
        clock.spend(20 if type(net).forward is plain else 5)
        F.binary_cross_entropy(net(x).rest[0]["probability"], x).backward()

    plain = Model.forward
    exec(tune(step, clock).code, {"torch": torch, "net": net})
    assert type(net).forward is not plain
    assert (net(x).mean.dtype, net(x).rest[0]["probability"].dtype) == (torch.float32, torch.float32)


def test_a_model_in_16_bits_may_change_by_its_own_rounding_noise():
    class Reordered(nn.Linear):
        """With channels_last it rounds otherwise, as another kernel would."""

        def forward(self, x):
            flat = x.flatten(1)
            if x.is_contiguous():
                return super().forward(flat)
            return sum(F.linear(a, w) for a, w in zip(flat.chunk(2, 1), self.weight.chunk(2, 1), strict=True))

    clock, x = Clock(), torch.randn(256, 8, 2, 2).bfloat16()
    deep = [layer for _ in range(14) for layer in (nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU())]
    first = charge(nn.Conv2d(8, 8, 1), clock, plain=200, channels_last=100)
    net = nn.Sequential(first, Reordered(32, 32, bias=False), *deep).bfloat16()
    step = torch.no_grad()(lambda: (scores := net(x), scores.argmax(1)))
    (change,) = tune(step, clock).changes
    assert "within rounding noise" in change.reason
    assert tune(step, clock, tolerance=0.02).changes == []


@pytest.mark.parametrize(("settings", "kept"), [({}, []), ({"tolerance": 0.05}, ["autocast-bf16"])])
def test_a_new_pinn_gets_no_narrower_type_although_its_error_is_still_small(settings, kept):
    def step():
        x = points.clone().requires_grad_()
        optimizer.zero_grad()
        F.mse_loss(grad(net(x).sum(), x, create_graph=True)[0], points.cos()).backward()
        optimizer.step()

    clock, points, grad = Clock(), torch.rand(128, 1) * 6 - 3, torch.autograd.grad
    net = charge(nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1)), clock, plain=200, tf32=150, bf16=100)
    optimizer = torch.optim.Adam(net.parameters(), 0.01, fused=True)
    tuning = tune(step, clock, **settings)
    assert ids(tuning.changes) == kept
    refused = [trial.id for trial in tuning.rejected if trial.is_inexact and "on derivatives" in trial.reason]
    assert refused == ([] if kept else ["tf32", "autocast-bf16"])
