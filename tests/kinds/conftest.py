import pytest


@pytest.fixture
def prepare(monkeypatch):
    """The real runners and programs, with "cuda" read as "cpu"."""
    import torch

    from tcwork.cuda.flags import reset_flags
    from tcwork.cuda.job import Journal
    from tcwork.sources.worker import session

    class OnCpu(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _types, args=(), kwargs=None):
            kwargs = {name: "cpu" if name == "device" else value for name, value in (kwargs or {}).items()}
            if function is torch.Tensor.cuda:
                return args[0]
            if function in (torch.mm, torch.bmm) and "out_dtype" in kwargs:  # CUDA only
                return function(*(operand.to(kwargs["out_dtype"]) for operand in args))
            return function(*args, **kwargs)

    monkeypatch.setattr(session, "require_memory", lambda _: None)
    with OnCpu():
        yield lambda experiment: session.prepare_job(experiment, Journal())
    reset_flags()
