import pytest


@pytest.fixture
def seed_and_flags():
    import torch

    from tcwork.cuda.flags import keeping_flags, reset_flags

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
