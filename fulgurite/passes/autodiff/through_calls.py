"""Differentiates a repeated function once, for all of its calls."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

from xdsl.dialects.builtin import IntegerAttr, ModuleOp, UnitAttr, i64
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, SSAValue

from fulgurite.capture.formulas import Formulas
from fulgurite.dialects.torch import boundary, control, outlining
from fulgurite.dialects.torch.aten import aten
from fulgurite.ir import calls, functions
from fulgurite.ir.builder import Builder, Provenance
from fulgurite.ir.interfaces import made_by
from fulgurite.ir.op import Op
from fulgurite.ir.types import has_grad, without_grad
from fulgurite.ir.value import Value, is_tensor
from fulgurite.passes.autodiff.backpropagation import Backpropagation, OutputSet
from fulgurite.passes.autodiff.joint import Joint
from fulgurite.passes.autodiff.partition import copy_forward
from fulgurite.passes.autodiff.repeated import Saved, part
from fulgurite.passes.autodiff.rules import Rules, accumulated


def _calls_between_nodes(main: FuncOp) -> set[Op]:
    """The calls whose ops do not all reach the same outputs, and so belong to several nodes."""
    ops = list(main.body.block.ops)
    ends = (x for x in ops if x.name == boundary.result.name or boundary.is_epilogue(x))
    visible = {x for op in (*ends, ops[-1]) for x in op.operands if has_grad(x.type)}
    reach = defaultdict(int, {x: 1 << index for index, x in enumerate(visible)})
    found: set[Op] = set()
    for op in reversed(functions.body(main)):
        is_uneven = len({reach[y] for y in op.results} - {0}) > 1
        if op.operator is calls.call and (is_uneven or any(y in visible for y in op.results)):
            found.add(op)
            func, inside = calls.callee(op), defaultdict[SSAValue, OutputSet](int)
            for x, y in zip(functions.returned(func), op.results, strict=True):
                inside[x] |= reach[y]
            for inner in reversed(functions.body(func)):
                _spread(inner, inside)
            for x, arg in zip(op.operands, func.args, strict=True):
                reach[x] |= inside[arg]
        else:
            _spread(op, reach)
    return found


def _spread(op: Op, reach: defaultdict[SSAValue, OutputSet]) -> None:
    for x, y in itertools.product(op.operands, op.results):
        reach[x] |= reach[y] if has_grad(x.type) else 0


class _Derivative(NamedTuple):
    forward: FuncOp
    # It takes `saved`, the cotangents, and the partial cotangents that operands have already.
    backward: FuncOp
    saved: Sequence[Saved]
    # The positions of the operands whose cotangents it returns.
    gradients: Sequence[int]


class ThroughCalls(Backpropagation):
    def __init__(
        self, module: ModuleOp, forward: Block, in_forward: Mapping[SSAValue, SSAValue]
    ) -> None:
        """`forward` is the copy of @main without `grad`, whose calls it redirects."""
        self._formulas, self._in_forward = Formulas(), in_forward
        super().__init__(module, in_forward, self._formulas)
        self._derivatives: dict[object, _Derivative] = {}
        self._pairs = itertools.count()
        # The results that have several users, by their functions and positions.
        self._forks: set[tuple[FuncOp, int]] = set()
        for func, own in calls.by_callee(calls.calls_in(forward), module).items():
            plain = self._add("forward", _without_gradients(func)[0], func)
            forks = (y for y in own[len(own) // 2].results if not y.has_one_use())
            self._forks.update((func, y.index) for y in forks)
            for op in own:
                calls.redirect(op, plain, op.operands, len(op.results))
            func.attributes[functions.REFERENCE] = UnitAttr()

    def _add(self, direction: str, block: Block, like: FuncOp) -> FuncOp:
        func = functions.add_function(self._module, f"{like.sym_name.data}_{direction}", block)
        func.attributes[calls.REPEATED], func.location = UnitAttr(), like.location
        return func

    def _partials_of(
        self, op: Op, cotangents: Sequence[Value | None], reach: OutputSet
    ) -> Sequence[tuple[SSAValue, Value]]:
        if op.operator is not calls.call:
            return super()._partials_of(op, cotangents, reach)
        # A weight that the calls share has one running sum, which each adds to in its kernels.
        sums = (None if _is_carried(x) else self._partials[x].pop(reach, None) for x in op.operands)
        func = calls.callee(op, self._module)
        given = [_terms(x, (func, at) in self._forks) for at, x in enumerate(cotangents)]
        given += (_terms(x, False) for x in sums)
        key = func, tuple(map(len, given))
        if key not in self._derivatives:
            self._derivatives[key] = self._derive(*key)
        forward, backward, saved, gradients = self._derivatives[key]
        call = self._in_forward[op.results[0]].owner
        assert isinstance(call, Op)
        calls.redirect(call, forward, call.operands, len(call.results))
        values = (*call.operands, *call.results)
        operands = [*(Value(values[x.position]) for x in saved), *itertools.chain(*given)]
        types = backward.function_type.outputs.data
        pullback = calls.call.emit([calls.reference_to(backward), operands], types)
        call.attributes[calls.PAIR] = IntegerAttr(next(self._pairs), i64)
        pullback.attributes[calls.PAIR] = call.attributes[calls.PAIR]
        return [(op.operands[at], x) for at, x in zip(gradients, pullback.values, strict=True)]

    def _derive(self, func: FuncOp, counts: Sequence[int]) -> _Derivative:
        """`counts` says how many partial cotangents each result has, and then each argument."""
        forward, plain = _without_gradients(func)
        rules, block = Rules(self._formulas, plain.__getitem__), Block()
        totals: dict[SSAValue, Value] = {}
        with Builder(self._module, block) as builder:
            ends = zip((*functions.returned(func), *func.args), counts, strict=True)
            for x in (x for x, count in ends for _ in range(count)):
                cotangent = block.insert_arg(without_grad(x.type), len(block.args))
                cotangent.name_hint = "grad"
                totals[x] = accumulated(totals.get(x), Value(cotangent))
            for op in reversed(functions.body(func)):
                if any(cotangents := [totals.get(y) for y in op.results]):
                    builder.provenance = Provenance.in_backward(op)
                    for x, partial in rules.partials(op, cotangents):
                        totals[x] = accumulated(totals.get(x), partial)
        reached = [arg for arg in func.args if arg in totals]
        block.add_op(control.yield_.create([[totals[arg] for arg in reached]], ()))
        forward, (backward,), saved = part(Joint.of(self._module, forward, [block]))
        funcs = self._add("forward", forward, func), self._add("backward", backward, func)
        return _Derivative(*funcs, saved, [arg.index for arg in reached])


def _is_carried(x: SSAValue) -> bool:
    return isinstance(x.owner, calls.call.op_class)


def _terms(cotangent: Value | None, splits: bool) -> list[Value]:
    """The sum of two is left to the function that reads it, where it takes no kernel of its own."""
    if cotangent is None:
        return []
    *terms, alpha = made_by(cotangent, aten("add.Tensor")) or [None]
    is_sum = alpha == 1 and all(is_tensor(x) and x.type == cotangent.type for x in terms)
    return (
        cast(list[Value], terms)
        if splits and is_sum and not cotangent.ssa.first_use
        else [cotangent]
    )


def _without_gradients(func: FuncOp) -> tuple[Block, dict[SSAValue, SSAValue]]:
    return copy_forward(func, functions.body(func), functions.returned(func))


def flatten_for_nodes(module: ModuleOp, main: FuncOp) -> None:
    """Inline each call that cannot be differentiated as a whole."""
    outlining.inline(module, keep=calls.is_repeated)
    if calls.calls_in(main.body.block):
        uneven = _calls_between_nodes(main)
        outlining.inline(module, keep=lambda op: op not in uneven)


def inline_single_calls(module: ModuleOp) -> None:
    """Such as the last step of a loop, whose backward has no sums to add to."""
    if single := {own[0] for own in calls.repeated_calls(module).values() if len(own) == 1}:
        outlining.inline(module, keep=lambda op: op not in single)
