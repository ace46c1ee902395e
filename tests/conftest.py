import os
from unittest import mock

import pytest
import torch

from fulgurite.capture import replays
from fulgurite.dialects.torch.decompositions import DECOMPOSITIONS
from fulgurite.ir.operator import GRADIENTS
from fulgurite.pipelines import registry


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("real_gpu") and "VIRTUAL_GPU_BUILD" in os.environ:
        pytest.skip("beyond the simulator")


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FULGURITE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.compiler.reset()
    torch.manual_seed(0)
    replays.DRAWN.clear()


@pytest.fixture(autouse=True)
def _forget_extensions():
    with (
        mock.patch.dict(DECOMPOSITIONS),
        mock.patch.dict(GRADIENTS),
        mock.patch.dict(registry.ADDED),
    ):
        yield
