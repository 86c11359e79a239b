import pytest


@pytest.fixture
def seed_and_flags(monkeypatch):
    """Also takes out what pasted lines put into PyTorch's classes."""
    import torch

    from tcwork.cuda.flags import keeping_flags, reset_flags

    for kind in (torch.nn.Sequential, torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d):
        monkeypatch.setattr(kind, "forward", kind.forward)
    torch.manual_seed(0)
    with keeping_flags():
        reset_flags()
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Where graphs run. On the CPU they are faked."""
    from tcwork.tuning import graphs
    from tests.support.tuning import fake_graphs

    if request.param == "cpu":
        fake_graphs(monkeypatch)
    graphs.outcomes.clear()
    return request.param


@pytest.fixture
def replays(device, monkeypatch):
    from tcwork.tuning.graph_capture import Graph

    counted, replay = [], Graph.replay
    monkeypatch.setattr(Graph, "replay", lambda *args: counted.append(None) or replay(*args))
    return counted
