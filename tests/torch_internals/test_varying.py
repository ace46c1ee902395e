import types

import torch

import fulgurite
from fulgurite.frontend import decoding
from fulgurite.torch_internals.varying import Symbol, Varying


def test_what_is_known_to_vary_compiles_once_for_batch_1_and_once_for_the_rest(monkeypatch):
    def what_varies(variables):
        x, state = variables["args"]
        dims = {0: Symbol.OWN, 1: Symbol.SHARED}
        return Varying({id(x): dims, id(state.past): dims}, ("length",))

    monkeypatch.setattr(decoding, "what_varies", what_varies)
    model = lambda x, state: x.sum() + state.past.sum() + state.length
    program = fulgurite.lower(model).run_passes("default")
    for batch, length in ((1, 2), (3, 3), (2, 5), (4, 2)):
        x = torch.randn(batch, length, 8)
        # It is a view only in the first calls.
        state = types.SimpleNamespace(past=(2 * x)[:, -9:] if batch % 2 else 2 * x, length=length)
        torch.testing.assert_close(program(x, state), model(x, state))
    assert len(program.graphs) == 2 and "[s0, s1, 8]" in str(program.graphs[1])
    assert not vars(x)
