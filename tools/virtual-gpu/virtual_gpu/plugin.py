"""For pytest: a test that leaves the device faulted fails alone, and not with all that follow."""

from collections.abc import Iterator

import pytest

import virtual_gpu


@pytest.fixture(autouse=True)
def _usable_device() -> Iterator[None]:
    yield
    if virtual_gpu.clear_fault():
        pytest.fail("a kernel faulted; on a real device each later test would fail too")
