import pytest

from fulgurite.runtime.cuda_graphs import replayer


@pytest.fixture(autouse=True)
def _no_stream_has_drawn(monkeypatch):
    monkeypatch.setattr(replayer, "_RANDOM_STREAMS", {})
