"""Python's floats, which round at each step, and NumPy's memory, which storages can share."""

import numpy as np
import torch
from parity.harness import parity


@parity
def test_a_changing_float_is_computed_as_python_does(compile, device):
    f = compile(lambda x, t: (x * (t // 0.1), x * ((t + 1e16) - 1e16), x * (t % 1)))
    return [f(torch.ones((), device=device), t) for t in (0.25, 0.35, 0.5, 1.0, -1.0, 0.1)]


@parity
def test_a_branch_on_a_floor_division(compile, device):
    f = compile(lambda x, t: x + 1 if t // 0.1 == 9 else x - 1)
    return [f(torch.ones((), device=device), t) for t in (0.25, 0.35, 1.0)]


@parity
def test_a_changing_int_is_divided_by_a_float(compile, device):
    f = compile(lambda x, n: x * (n // 0.1))
    return [f(torch.ones((), device=device), n) for n in (3, 5, 8)]


@parity(fallback=True, devices=["cpu"])
def test_inputs_overlap_without_sharing_a_storage(compile, device):
    shared = np.zeros(4, dtype="f4")
    f = compile(lambda a, b: (a.add_(1), b * 2)[1])
    return f(torch.from_numpy(shared[1:]), torch.from_numpy(shared[:-1]))
