import importlib

import pytest


@pytest.fixture
def nvfuser_direct():
    return importlib.import_module("nvfuser_direct")
