import gc
import sys
import weakref

import torch

import fulgurite
from fulgurite.runtime.garbage import importing


def test_compiling_leaves_the_collector_as_it_was():
    before, during = gc.get_threshold(), []

    @fulgurite.module_pass
    def watch(module):
        during.append(gc.get_threshold())

    fulgurite.lower(lambda x: x + 1).run_passes([watch])(torch.ones(2))
    assert during[0][0] > before[0]
    assert gc.get_threshold() == before


def test_import_keeps_no_tensor_of_the_caller(monkeypatch):
    with importing():
        monkeypatch.setitem(sys.modules, "imported_meanwhile", sys)
        cycle = [torch.ones(1)]
        cycle.append(cycle)
        held = weakref.ref(cycle[0])
        del cycle
    assert held() is None
