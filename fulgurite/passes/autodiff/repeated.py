"""The two directions of a repeated function, which passes join and part as they do @main's.

Its forward returns its results, and then what only its backward needs. A call of backward takes
those, and any operands of the forward call, directly. So the caller knows whose memory is saved.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Attribute, Block, BlockArgument, SSAValue

from fulgurite.dialects.torch import control, saving
from fulgurite.dialects.torch.outlining import free_values, is_known_everywhere
from fulgurite.ir import calls, functions
from fulgurite.ir.builder import CHECKPOINT, KEPT, Builder
from fulgurite.ir.functions import storage_root
from fulgurite.ir.nodes import copy_block
from fulgurite.ir.op import Op, producer
from fulgurite.ir.value import Value
from fulgurite.passes.autodiff.joint import Joint


class Saved(NamedTuple):
    # Among the operands of the forward call, and then its results.
    position: int
    is_snapshot: bool


def part(joint: Joint) -> tuple[Block, Sequence[Block], Sequence[Saved]]:
    """Forward's block, backward's if there is one, and what that takes first."""
    for block in joint.pullbacks:
        _repeat_views(block)
    results = list(functions.returned(joint.func))
    forward, backwards, positions = joint.partition()
    end, saved = functions.terminator(forward), list[Saved]()
    for x in (end.operands[position] for own in positions for position in own):
        if is_snapshot := saving.is_snapshot(x):
            x = x.owner.operands[0]  # pyright: ignore
        if x not in (*forward.args, *results):
            results.append(x)
        saved.append(Saved((*forward.args, *results).index(x), is_snapshot))
    forward.erase_op(end)
    forward.add_op(ReturnOp(*results))
    functions.erase_dead_ops(forward)
    return forward, backwards, saved


def _repeat_views(backward: Block) -> None:
    """Let it take what the views are of."""
    first, copies = backward.first_op, dict[SSAValue, SSAValue]()
    assert first is not None

    def repeat(x: SSAValue) -> None:
        if x in copies or (op := producer(x)) is None or op.operator in saving.AS_SAVED:
            return
        if op.operator.is_view or is_known_everywhere(x):
            for operand in op.operands:
                repeat(operand)
            backward.insert_op_before(copy := op.clone(copies), first)
            for mark in (CHECKPOINT, KEPT):
                copy.attributes.pop(mark, None)

    for value in free_values(backward):
        repeat(value)
    for op in backward.ops:
        if any(x in copies for x in op.operands):
            op.operands = [copies.get(x, x) for x in op.operands]


class Repeated:
    """The calls of one function, each with the call of its backward if there is one."""

    def __init__(self, pairs: Sequence[Sequence[Op]], callers: Mapping[SSAValue, bool]) -> None:
        """`callers` says of each tensor that the caller sees whether eager saves it."""
        self._calls, self._pullbacks = [x[0] for x in pairs], [y for x in pairs for y in x[1:]]
        self.forward, *self.backwards = map(calls.callee, pairs[0])
        self._callers = callers
        # After `join`: what the calls pass for each argument of the joint function.
        self.passed: dict[BlockArgument, Sequence[SSAValue]] = {}
        # After `join`: the values that may be in a tensor of the caller's which eager saves.
        self.exposed: set[SSAValue] = set()

    @classmethod
    def all_in(cls, blocks: Sequence[Block], callers: Mapping[SSAValue, bool]) -> Iterator[Self]:
        """`blocks` is a function's block, and then those of its pullbacks."""
        pairs: defaultdict[Attribute | Op, list[Op]] = defaultdict(list)
        for op in filter(calls.is_repeated, calls.calls_in(*blocks)):
            pairs[op.attributes.get(calls.PAIR, op)].append(op)
        alike: defaultdict[tuple[FuncOp, ...], list[list[Op]]] = defaultdict(list)
        for pair in pairs.values():
            alike[tuple(map(calls.callee, pair))].append(pair)
        callees = [func for funcs in alike for func in funcs]
        for funcs, own in alike.items():
            is_pair = len(funcs) <= 2 and all(pair[0].parent is blocks[0] for pair in own)
            if is_pair and all(callees.count(func) == 1 for func in funcs):
                yield cls(own, callers)

    def join(self, module: ModuleOp) -> Joint:
        block = copy_block(self.forward.body.block)
        end, count = functions.terminator(block), max(map(self._outputs_of, self._calls))
        values = (*block.args, *end.operands)
        self.passed = dict(zip(block.args, _columns(self._calls), strict=True))
        columns = list(zip(*((*op.operands, *op.results) for op in self._calls), strict=True))
        end.operands, visible = end.operands[:count], len(block.args) + count
        self.exposed = {
            storage_root(x)
            for x, column in zip(values[:visible], columns, strict=False)
            if any(self._callers.get(storage_root(y)) for y in column)
        }
        pullbacks = [copy_block(func.body.block) for func in self.backwards]
        positions = {column: position for position, column in reversed(list(enumerate(columns)))}
        self._cotangents: list[Sequence[SSAValue]] = []
        for pullback in pullbacks:
            for arg, column in zip(pullback.args, _columns(self._pullbacks), strict=True):
                plain = tuple(x.owner.operands[0] if saving.is_snapshot(x) else x for x in column)  # pyright: ignore
                if (position := positions.get(plain)) is None:
                    self._cotangents.append(column)
                    continue
                # Eager saves `w * 1.0` in memory of its own, also once that is folded to `w`.
                x = values[position]
                if plain != column or (position >= visible and storage_root(x) in self.exposed):
                    block.insert_op_before(
                        op := saving.snapshot.create([Value(x), False], [x.type]), end
                    )
                    x = op.results[0]
                arg.replace_all_uses_with(x)
                pullback.erase_arg(arg)
            last = functions.terminator(pullback)
            pullback.add_op(control.yield_.create([list(map(Value, last.operands))], ()))
            pullback.erase_op(last)
        return Joint.of(module, block, pullbacks)

    def _outputs_of(self, call: Op) -> int:
        """How many of its first results are more than saved."""

        def is_output(y: SSAValue) -> bool:
            own = (op for op in functions.users(y) if op.attributes.get(calls.PAIR, op) != pair)
            return any(op.name != saving.snapshot.name or is_output(op.results[0]) for op in own)

        pair = call.attributes.get(calls.PAIR)
        return max((y.index + 1 for y in call.results if is_output(y)), default=0)

    def saved_by_eager(self) -> dict[SSAValue, bool]:
        """As `callers`, for the arguments. One tensor that all calls share counts as saved."""
        found: dict[SSAValue, bool] = {}
        for arg, column in self.passed.items():
            roots = set(map(storage_root, column))
            if len(roots) == 1 or roots <= self._callers.keys():
                found[arg] = len(roots) == 1 or all(map(self._callers.get, roots))
        return found

    def take_in(self, joint: Joint, wants: Callable[[Op], bool]) -> None:
        """Copy into the joint function the ops that compute an operand which all calls share."""
        block, inside = joint.forward, dict[SSAValue, SSAValue]()
        first = block.first_op
        assert first is not None

        def bring(x: SSAValue) -> SSAValue:
            if x in inside:
                return inside[x]
            if (op := producer(x)) and (is_known_everywhere(x) or wants(op)):
                block.insert_op_before(op.clone({y: bring(y) for y in op.operands}), first)
                inside[x] = first.prev_op.results[0]  # pyright: ignore
                first.prev_op.attributes.pop(CHECKPOINT, None)  # pyright: ignore
            else:
                inside[x] = arg = block.insert_arg(x.type, len(block.args))
                self.passed[arg] = [x] * len(self._calls)
                self.exposed.update([arg] if self._callers.get(storage_root(x)) else [])
            return inside[x]

        for arg, (x, *others) in list(self.passed.items()):
            if set(others) == {x} and (op := producer(x)) and wants(op):
                arg.replace_all_uses_with(bring(x))

    def replace(self, joint: Joint) -> None:
        """Use the parts of what `join` gave, in place of the present functions."""
        count = len(functions.returned(joint.func))
        forward, backwards, saved = part(joint)
        passed = [self.passed[arg] for arg in forward.args]
        for arg in [arg for arg in forward.args if arg.first_use is None]:
            del self.passed[arg]
            forward.erase_arg(arg)
        for func, block in zip((self.forward, *self.backwards), (forward, *backwards), strict=True):
            functions.set_block(func, block)
        for index, op in enumerate(self._calls):
            calls.redirect(op, self.forward, [self.passed[x][index] for x in forward.args], count)
            values = (*(column[index] for column in passed), *op.results)
            for pullback in self._pullbacks[index : index + 1]:
                taken = [self._protected(values[at], needs, op) for at, needs in saved]
                taken += (column[index] for column in self._cotangents)
                calls.redirect(pullback, self.backwards[0], taken, len(pullback.results))

    def _protected(self, x: SSAValue, is_snapshot: bool, call: Op) -> SSAValue:
        if not is_snapshot or not self._callers.get(storage_root(x)):
            return x
        taken = (op for op in functions.users(x) if op.name == saving.snapshot.name)
        if (op := next((op for op in taken if op.parent is call.parent), None)) is not None:
            return op.results[0]
        with Builder.after(call):
            snapshot = saving.snapshot(Value(x)).ssa
        snapshot.name_hint = x.name_hint
        return snapshot


def _columns(ops: Sequence[Op]) -> list[tuple[SSAValue, ...]]:
    return list(zip(*(op.operands for op in ops), strict=True))
