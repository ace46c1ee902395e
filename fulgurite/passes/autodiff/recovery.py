"""How a node's residuals follow from what it saves, so that second derivatives need no inputs.

The residuals are the values of `@reference` that backward reads straight after `autodiff`. A pass
that saves other values in their place leaves a function, which computes them only when asked.
"""

import functools
import itertools
import math
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from xdsl.dialects.builtin import UnitAttr
from xdsl.dialects.func import ReturnOp
from xdsl.ir import Block, SSAValue

from fulgurite import torch_internals as internals
from fulgurite.dialects import prim
from fulgurite.dialects.torch import autograd, boundary, saving
from fulgurite.dialects.torch.aten import aten
from fulgurite.dialects.torch.collectives import communicates
from fulgurite.dialects.torch.decompositions import DECOMPOSITIONS
from fulgurite.dialects.torch.library import is_custom
from fulgurite.ir import calls, foreign, functions
from fulgurite.ir.builder import Builder
from fulgurite.ir.op import Effect, Op, module_of, producer
from fulgurite.ir.types import TensorType, can_have_grad, has_grad
from fulgurite.ir.value import Value
from fulgurite.passes.autodiff.backpropagation import Node
from fulgurite.passes.autodiff.slicing import extract, move_into

# On an op whose result is not the residual, but gives every derivative that the residual would.
STAND_IN = "torch.stand_in"
_TESTS = (prim.eq, prim.ne, prim.lt, prim.le, prim.gt, prim.ge)
_SAME_VALUE = (*saving.AS_SAVED, boundary.result)


def suffice(
    node: Node, read: Collection[SSAValue], in_forward: Mapping[SSAValue, SSAValue]
) -> bool:
    """Whether derivatives of every order need only the values of forward that backward has `read`.

    A second derivative gives each of those a cotangent too, which goes on by the same formulas.
    """
    own = {y for op in node.ops for y in op.results}
    for op in node.ops:
        is_opaque = op.operator is calls.call or op.regions or is_custom(op)
        if is_opaque or communicates(op) or _counts_zeros(op):
            return False
        for x in op.operands:
            is_outside = has_grad(x.type) and x not in own and x not in node.inputs
            if is_outside and in_forward[x] in read:  # A rule has given it no gradient.
                return False
        if any(in_forward[x] not in read for x in _may_be_read(op)):
            return False
    return True


def _counts_zeros(op: Op) -> bool:
    """Under `create_graph=True` its formula branches on data, so it has to run op by op."""
    return "reduce" in op.operator.positions and op.argument("reduce") == "prod"


def _may_be_read(op: Op) -> Sequence[SSAValue]:
    """A formula may read more under `create_graph=True`, or if more results have a cotangent."""
    if op.operator is autograd.attach:
        own = [op.results[index] for index in op.argument("own_results")]
        return [*(x.ssa for x in op.argument("saved")), *own]
    is_plain = op.operator.is_view or op.name in DECOMPOSITIONS
    if is_plain or len(_floats(op.results)) < 2:
        return ()
    return [x for x in op.operands if isinstance(x.type, TensorType)]


def _floats(values: Sequence[SSAValue]) -> list[SSAValue]:
    return [x for x in values if isinstance(x.type, TensorType) and can_have_grad(x.type.dtype)]


def recover(
    node: Op,
    forward: Block,
    old: Sequence[SSAValue],
    new: Sequence[SSAValue],
    originals: Mapping[SSAValue, SSAValue],
    readers: Sequence[SSAValue] = (),
) -> dict[str, Any]:
    """The arguments of a `torch.attach` that change, as it saves `new` in the place of `old`.

    `old` are values of `forward`, to which `originals` maps those of the function that has `new`.
    `readers` are the arguments in which backward has taken `old`.
    """
    module, block = module_of(node), Block(arg_types=[x.type for x in new])
    if earlier := (name := node.argument("recovery")) and functions.lookup(module, name.name):
        earlier.detach()
    live, kept = _known(new, block.args, originals)
    values = {x: live[x] for x in old if x in live and not saving.is_snapshot(x)}
    wanted = [x for at, x in enumerate(old) if not earlier or earlier.args[at].first_use]
    tests = {_tested(x, originals): arg for x, arg in zip(new, block.args, strict=True)}
    with Builder(module, block):
        for at, (x, reader) in enumerate(zip(old, readers, strict=False)):
            is_handed_on = not earlier or _is_only_returned(earlier.args[at])
            if x not in kept and is_handed_on and (found := _stand_in(x, reader, tests)):
                values[x] = found
    # As in eager, a write through `.data` shows in a view of the caller's tensor, and only there.
    views = [x for x in wanted if functions.storage_root(x) in live and not saving.is_snapshot(x)]
    for known, group in ((live, views), (kept, wanted)):
        if missing := [x for x in group if x not in values]:
            part, taken = extract(forward, missing, known.__contains__)
            if not all(x in known for x in taken) or not all(map(_repeats, functions.ops_of(part))):
                return {"residuals": None, "recovery": None}
            results = move_into(block, part, [known[x] for x in taken])
            values.update(zip(missing, results, strict=True))
    results = [values.get(x) for x in old]
    if earlier:
        results = move_into(block, earlier.body.detach_block(0), results)
    if results == list(block.args):
        return {"recovery": None}
    block.add_op(ReturnOp(*results))  # pyright: ignore[reportArgumentType]
    functions.erase_dead_ops(block)
    func = functions.add_function(module, "recovery", block, reference=True)
    return {"recovery": calls.reference_to(func)}


def _known(
    new: Sequence[SSAValue], arguments: Sequence[SSAValue], originals: Mapping[SSAValue, SSAValue]
) -> tuple[dict[SSAValue, SSAValue], dict[SSAValue, SSAValue]]:
    """The argument that holds each old value: without the snapshots, and with those preferred."""
    live, snapshots = dict[SSAValue, SSAValue](), dict[SSAValue, SSAValue]()
    for x, argument in zip(new, arguments, strict=True):
        found = snapshots if saving.is_snapshot(x) else live
        while True:
            if x in originals:
                found[originals[x]] = argument
            if (op := producer(x)) is None or op.operator not in _SAME_VALUE:
                break
            x = op.operands[0]
    return live, live | snapshots


def _repeats(op: Op) -> bool:
    """A call or a kernel refers to something that later passes change."""
    return op.effect is Effect.NONE and not op.regions and not any(foreign.symbols_named(op))


def _is_only_returned(x: SSAValue) -> bool:
    return all(isinstance(use.operation, ReturnOp) for use in x.uses)


def _tested(mask: SSAValue, originals: Mapping[SSAValue, SSAValue] | None = None) -> object:
    """For a comparison with a number: the value, the dtype that is compared, test and number."""
    op = producer(mask)
    if op is None or op.operator not in _TESTS or isinstance(number := op.arguments[1], Value):
        return None
    x = op.operands[0]
    is_new = originals is None or x not in originals
    if is_new and (source := producer(x)) is not None and source.operator is prim.cast:
        x = source.operands[0]
    return x if originals is None else originals.get(x), op.arguments[0].dtype, op.operator, number


def _stand_in(x: SSAValue, reader: SSAValue, saved: Mapping[object, SSAValue]) -> SSAValue | None:
    """For a tensor of which backward reads only the shape, or only tests whose results are saved.

    Such is the result of a ReLU. Any tensor that passes the same tests will do.
    """
    if not isinstance(type := x.type, TensorType):
        return None
    users = [use.operation for use in reader.uses]
    if len(users) == 1 and users[0].name == prim.cast.name:
        users = [use.operation for use in users[0].results[0].uses]
    found = [_tested(op.results[0]) if len(op.results) == 1 else None for op in users]
    tests = [(x, *test[1:]) if isinstance(test, tuple) else None for test in found]
    if not all(test is not None and test in saved for test in tests):
        return None
    if tests and not type.dtype.is_floating_point:
        return None
    # An index has to be valid, and a float may be divided by.
    examples = _examples(type.dtype, tests) if tests else {(): int(can_have_grad(type.dtype))}
    (_, first), *others = examples.items()
    options = {"dtype": type.dtype, "device": type.device}
    full, fill = aten("full"), aten("masked_fill.Scalar")
    op = full.emit(full.bind([type.shape, first], options), [type])
    for outcomes, number in others:
        masks = (Value(saved[test]) for test in tests)
        agree = [m if is_true else ~m for m, is_true in zip(masks, outcomes, strict=True)]
        op = fill.emit([op.values[0], functools.reduce(operator.and_, agree), number], [type])
    op.attributes[STAND_IN] = UnitAttr()
    return op.results[0]


def _examples(dtype: torch.dtype, tests: Sequence[Any]) -> dict[tuple[bool, ...], float]:
    """A number for each way in which the tests can come out."""
    bounds, largest = sorted({float(test[3]) for test in tests}), torch.finfo(dtype).max
    between = ((a + b) / 2 for a, b in itertools.pairwise(bounds))
    numbers = [largest, -largest, *between, *bounds, math.inf, -math.inf, math.nan]
    with internals.on_real_tensors():
        x = torch.tensor(numbers, dtype=torch.float64, device="cpu").to(dtype)
        outcomes = [test.impl(x.to(cast), number).tolist() for _, cast, test, number in tests]
        found = zip(zip(*outcomes, strict=True), x.tolist(), strict=True)
    return dict(reversed(list(found)))
