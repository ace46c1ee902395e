import gc

import torch

import fulgurite


def test_compiling_leaves_the_collector_as_it_was():
    before, during = gc.get_threshold(), []

    @fulgurite.module_pass
    def watch(module):
        during.append(gc.get_threshold())

    fulgurite.lower(lambda x: x + 1).run_passes([watch])(torch.ones(2))
    assert during[0][0] > before[0]
    assert gc.get_threshold() == before
