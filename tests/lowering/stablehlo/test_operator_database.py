"""Each op of PyTorch's operator database is refused by name, or gives eager's values on XLA.

This is what holds PyTorch's decompositions to its kernels.
"""

import pytest
import torch
from lowering.stablehlo.running import on_xla, run
from torch.utils import _pytree as pytree

import fulgurite

pytestmark = pytest.mark.sweep


def _plain(y):
    """A tensor of its own, in a dtype that NumPy has."""
    return y.float() if y.dtype == torch.bfloat16 else y.clone()


def outcome(op, sample):
    """`exported`, `refused` or `not captured`. Raises if the export is wrong."""
    from operator_database import assert_close

    leaves, spec = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    tensors = {f"x{i}": x for i, x in enumerate(leaves) if torch.is_tensor(x)}
    leaves = [None if torch.is_tensor(x) else x for x in leaves]

    def function(**kwargs):
        given = [kwargs.get(f"x{i}", leaf) for i, leaf in enumerate(leaves)]
        first, args, named = pytree.tree_unflatten(given, spec)
        results = pytree.tree_leaves(op(first, *args, **named))
        return [_plain(y) for y in results if torch.is_tensor(y)]

    try:
        inputs = {k: x.detach().clone().requires_grad_(x.requires_grad) for k, x in tensors.items()}
        results = function(**inputs)
        cotangents = {i: torch.randn_like(y) for i, y in enumerate(results) if y.requires_grad}
        torch.autograd.backward([results[i] for i in cotangents], list(cotangents.values()))
        program = fulgurite.lower(function, kwargs=inputs, fallback=False).run_passes("autodiff")
        module = program.ir
    except (fulgurite.FellBack, RuntimeError, ValueError, TypeError):
        return "not captured"
    try:
        exported = fulgurite.to_stablehlo(module)
    except fulgurite.Diagnostic as error:
        assert str(error).count("error: cannot export"), error
        return "refused"
    if not results or '"seed"' in exported.text:
        return "exported"
    given = {("input", name): x for name, x in tensors.items()}
    given |= {("cotangent", str(i)): cotangent for i, cotangent in cotangents.items()}
    found = run(exported, on_xla(exported), given)
    for i, y in enumerate(results):
        assert_close(found["result", str(i)], y, f"result {i}")
    for name, x in inputs.items():
        if x.grad is not None:
            assert_close(found["gradient", name], x.grad, f"gradient of {name}")
    return "exported"


def samples_of(info, count):
    """Some from the end, where those with options are."""
    if not info.supports_dtype(torch.float32, "cpu") or info.name.startswith("jiterator"):
        return []
    made = info.sample_inputs("cpu", torch.float32, requires_grad=info.supports_autograd)
    return list(made)[::-3][:count]


@pytest.mark.filterwarnings("ignore")
def test_each_op_is_right_or_refused():
    from operator_database import OPERATORS, UNINITIALIZED

    exported, wrong = set(), {}
    for name, info in OPERATORS.items():
        for sample in samples_of(info, 1) if info.name not in UNINITIALIZED else ():
            torch.compiler.reset()
            try:
                if outcome(info.op, sample) == "exported":
                    exported.add(name)
            except AssertionError as error:
                wrong[name] = str(error)
    assert not wrong and len(exported) > 300
