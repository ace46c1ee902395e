"""Predicts the memory of one step from the IR, at the example sizes. Arguments do not count."""

from collections import Counter
from collections.abc import Iterable

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import OpResult, SSAValue

from fulgurite.dialects import fusion
from fulgurite.dialects.torch import autograd, boundary, head_loss
from fulgurite.ir import functions
from fulgurite.ir.op import Op, producer
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.types import TensorType
from fulgurite.passes.autodiff.partition import Split


def memory_of(value: SSAValue) -> SSAValue:
    """Like `storage_root`, but also through `torch.result`, which seldom has to copy."""
    root = functions.storage_root(value)
    op = producer(root)
    return memory_of(op.operands[0]) if op is not None and op.operator is boundary.result else root


def _nodes(module: ModuleOp) -> list[Op]:
    main = functions.lookup(module, "main")
    return [op for op in functions.body(main) if op.operator is autograd.attach]


def _in_forward(value: SSAValue, module: ModuleOp) -> SSAValue:
    """The memory behind a value of @main."""
    op = producer(value)
    if op is not None and op.operator is autograd.call:
        assert isinstance(value, OpResult)
        value = functions.returned(autograd.callee(op, module))[value.index]
    return memory_of(value)


def _saved_roots(module: ModuleOp) -> list[SSAValue]:
    saved = (value.ssa for node in _nodes(module) for value in node.argument("saved"))
    roots = dict.fromkeys(_in_forward(value, module) for value in saved)
    return [root for root in roots if isinstance(root.type, TensorType)]


def saved_values(module: ModuleOp) -> list[SSAValue]:
    """The tensors that backward holds: one value for each storage, however many views it has."""
    return list(filter(producer, _saved_roots(module)))


def copied_arguments(module: ModuleOp) -> list[SSAValue]:
    """The arguments of which backward holds a copy, since the caller may overwrite them."""
    split = Split.of(module)
    exposed = functions.unsaved_arguments(split.forward) if split else ()
    return [root for root in _saved_roots(module) if root in exposed]


def saved_bytes(module: ModuleOp) -> int:
    held = (*saved_values(module), *copied_arguments(module))
    return sum(ShapeEnv(module).bytes_of(value.type) for value in held)


def peak_bytes(module: ModuleOp) -> int:
    """The most that is in use during a forward, and then a backward while the outputs are kept."""
    ledger, main = _Ledger(ShapeEnv(module)), functions.lookup(module, "main")
    calls = [op for op in functions.body(main) if op.operator is autograd.call]
    forward = autograd.callee(calls[0], module) if calls else main
    results = ledger.run(forward, {})
    if not calls:
        return ledger.peak
    given = {
        node: [_in_forward(value.ssa, module) for value in node.argument("saved")]
        for node in _nodes(module)
    }
    ledger.add(sum(ShapeEnv(module).bytes_of(x.type) for x in copied_arguments(module)))
    for saved in given.values():
        ledger.hold(saved)
    ledger.hold(memory_of(y) for y in functions.returned(forward) if _is_result(y))
    ledger.drop(results)
    handed_on: dict[SSAValue, list[SSAValue]] = {}
    for node, saved in reversed(given.items()):
        backward = autograd.callee(node, module)
        memory: dict[SSAValue, SSAValue] = dict(zip(backward.args, saved, strict=False))
        for result, arg in zip(node.results, backward.args[len(saved) :], strict=True):
            if shares := handed_on.pop(result, None):
                memory[arg] = shares[0]
                ledger.drop(shares[1:])
        for x, grad in zip(node.argument("inputs"), ledger.run(backward, memory), strict=True):
            handed_on.setdefault(x.ssa, []).append(grad)
    return ledger.peak


def peak_within(func: FuncOp, given: dict[SSAValue, SSAValue], shape_env: ShapeEnv) -> int:
    """The peak of one function, which holds the memory that `given` names for its arguments."""
    ledger = _Ledger(shape_env)
    ledger.hold(given.values())
    ledger.run(func, given)
    return ledger.peak


def _is_result(value: SSAValue) -> bool:
    op = producer(value)
    return op is not None and op.operator is boundary.result


class _Ledger:
    """Counts the holders of each storage, as the runtime's reference counts do."""

    def __init__(self, shape_env: ShapeEnv) -> None:
        self._shape_env, self._holders = shape_env, Counter[SSAValue]()
        self._in_use = self.peak = 0

    def _size(self, root: SSAValue) -> int:
        return self._shape_env.bytes_of(root.type) if producer(root) else 0

    def add(self, size: int) -> None:
        self._in_use += size

    def hold(self, roots: Iterable[SSAValue]) -> None:
        for root in roots:
            if not self._holders[root]:
                self._in_use += self._size(root)
            self._holders[root] += 1
        self.peak = max(self.peak, self._in_use)

    def drop(self, roots: Iterable[SSAValue]) -> None:
        for root in roots:
            self._holders[root] -= 1
            if not self._holders[root]:
                self._in_use -= self._size(root)

    def run(self, func: FuncOp, given: dict[SSAValue, SSAValue]) -> list[SSAValue]:
        """Takes over one hold on each of `given`, and leaves one on all that it returns."""

        def root(value: SSAValue) -> SSAValue:
            own = memory_of(value)
            return given.get(own, own)

        block = func.body.block
        last_use = {operand: op for op in block.ops for operand in op.operands}
        self.hold(arg for arg in block.args if arg not in given)
        self.drop(root(arg) for arg in block.args if arg not in last_use)
        for op in functions.ops_of(block):
            reused = [op.operands[index] for index in fusion.overwrites(op) if index is not None]
            reused = [x for x in reused if self._holders[root(x)] == 1]
            self.drop(map(root, reused))
            self.hold(map(root, op.results))
            if op.operator is head_loss.linear_cross_entropy:
                self.peak = max(
                    self.peak, self._in_use + head_loss.scratch_bytes(op, self._shape_env)
                )
            touched = [x for x in dict.fromkeys((*op.operands, *op.results)) if x not in reused]
            self.drop(root(value) for value in touched if last_use.get(value, op) is op)
        returned = functions.returned(func)
        self.hold(map(root, returned))
        self.drop(map(root, dict.fromkeys(returned)))
        return list(map(root, returned))
