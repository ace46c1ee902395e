import pytest
from lowering.nvfuser import checks

from fulgurite.lowering.triton import TARGET


def pytest_runtest_setup(item):
    if item.get_closest_marker("triton") and (missing := TARGET.missing()):
        pytest.skip(missing)


@pytest.fixture(autouse=True)
def _on_this_target(monkeypatch, tmp_path_factory):
    """Points the checks that the GPU targets share at this one."""
    monkeypatch.setattr(checks, "PIPELINE", "default{target=triton}")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "triton"))
