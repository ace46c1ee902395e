import os
from unittest import mock

import pytest
import torch

from fulgurite.dialects.prim import elementwise
from fulgurite.dialects.text import context
from fulgurite.dialects.torch.decompositions import DECOMPOSITIONS
from fulgurite.frontend.dynamo import Frontend
from fulgurite.ir.foreign import Foreign
from fulgurite.ir.operator import GRADIENTS
from fulgurite.ir.transforms import BATCHING, TANGENTS
from fulgurite.ir.value import OPERATORS
from fulgurite.pipelines import registry
from fulgurite.runtime import rng


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("real_gpu") and "VIRTUAL_GPU_BUILD" in os.environ:
        pytest.skip("beyond the simulator")


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FULGURITE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        # Otherwise a test might run nothing of the compiler.
        patch.setenv("FULGURITE_WARM_START", "0")
        yield


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.compiler.reset()
    torch.manual_seed(0)
    rng.CHOICES.clear()


@pytest.fixture(autouse=True)
def _forget_extensions():
    with (
        mock.patch.dict(DECOMPOSITIONS),
        mock.patch.dict(GRADIENTS),
        mock.patch.dict(TANGENTS),
        mock.patch.dict(BATCHING),
        mock.patch.dict(registry.ADDED),
        mock.patch.dict(context.ADDED),
        # In torch 2.10, an export that raises leaves a hook here.
        mock.patch.dict(torch.nn.modules.module._global_buffer_registration_hooks),
    ):
        yield
    for added in elementwise.ADDED:
        OPERATORS.pop(added.name, None)
    for name in [name for name, operator in OPERATORS.items() if isinstance(operator, Foreign)]:
        del OPERATORS[name]


@pytest.fixture(autouse=True)
def _something_is_compiled(request, monkeypatch):
    """A test whose Programs all ran in eager would pass whatever the compiler does."""
    enter, outcomes = Frontend._enter, []
    is_about_compiled_code = request.path.parent.name in ("passes", "checking", "c")

    def watched(frontend, *arguments):
        result = enter(frontend, *arguments)
        hook = frontend.frame_hook
        has_reason = bool(frontend.fallbacks.counts or hook.graph_breaks or hook.deferred)
        is_compiled = any(graph.artifact for graph in hook.graphs)
        is_compiled = is_compiled or torch.compiler.is_exporting()  # That keeps no graph.
        outcomes.append(is_compiled or (has_reason and not is_about_compiled_code))
        return result

    monkeypatch.setattr(Frontend, "_enter", watched)
    yield
    assert not outcomes or any(outcomes), "it called a Program, but nothing was compiled"
