import pytest

from fulgurite.runtime.cuda_graphs import recorder


@pytest.fixture(autouse=True)
def _no_stream_has_drawn(monkeypatch):
    monkeypatch.setattr(recorder, "_DRAWING_STREAMS", {})
