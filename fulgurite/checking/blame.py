"""Finds the ops that a faulty pass got wrong.

Both stages run once more while every tensor and gradient is sampled. A value of the earlier stage
is lost if the later one computes nothing like it. Sound rewrites lose values too, but make up for
them before the end; the culprit starts a chain of lost values that reaches a result.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from fulgurite.checking.running import Runner, with_same_samples
from fulgurite.checking.tolerance import tolerated
from fulgurite.dialects.torch import boundary
from fulgurite.ir import functions
from fulgurite.ir.op import Effect, Op, Parameter, location_of, producer
from fulgurite.ir.operator import Operator
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import OPERATORS, Value
from fulgurite.passes.memory.bufferize import unbufferize

_SAMPLES = 64
# The most that two samples of one value may differ by, even in bf16.
_COARSEST = 0.025


def suspects(before: ModuleOp, after: ModuleOp, run: Runner) -> list[Op]:
    """Ops of the earlier stage, the likeliest first."""
    changed = changed_ops(before, after)
    old, new = _Samples(before, run), _Samples(after, run)
    found = _first_lost(old, new) or _last_lost_gradient(old, new)
    lines = set(map(location_of, changed))
    # A replacement may compute the right value on its way to a wrong one, which shows only later.
    feeding = [source for op in found for x in op.operands if (source := producer(x))]
    for candidates in (found, feeding):
        if touched := [op for op in candidates if location_of(op) in lines]:
            return touched
    return found or changed


def changed_ops(before: ModuleOp, after: ModuleOp) -> list[Op]:
    """The ops of the earlier stage that have no equal in the later one."""

    def keyed(module: ModuleOp) -> list[tuple[Op, Any]]:
        ops = functions.bodies(module)
        return [(op, (op.name, op.location, op.properties["args"])) for op in ops]

    remaining = Counter(key for _, key in keyed(after))
    remaining.subtract(key for _, key in keyed(before))
    return [op for op, key in keyed(before) if remaining[key] < 0 and location_of(op)]


class _Samples:
    def __init__(self, module: ModuleOp, run: Runner) -> None:
        # In the order in which they were computed.
        self.values: dict[SSAValue, tuple[int, torch.Tensor]] = {}
        self.gradients: dict[SSAValue, tuple[int, torch.Tensor]] = {}
        self._watched: list[SSAValue] = []
        self._tolerance = 1e-9
        self.module = with_same_samples(module)
        unbufferize(self.module)
        watchers = self._add_watchers()
        run(self.module)
        for op in watchers:
            op.detach()
            op.erase()
        by_count = defaultdict(list)
        for count, sample in (*self.values.values(), *self.gradients.values()):
            by_count[count].append(sample)
        self._by_count = {count: torch.stack(samples) for count, samples in by_count.items()}

    def _add_watchers(self) -> list[Op]:
        """Put an op that samples it right behind the definition of each tensor."""
        parameters = Parameter("x"), Parameter("index")
        watch = Operator("check.watch", parameters, None, self._see, Effect.OBSERVABLE)
        del OPERATORS[watch.name]  # No text may name it.
        watchers: list[Op] = []
        for func in functions.functions(self.module):
            block = func.body.block
            ops = [op for op in functions.ops_of(block) if not boundary.is_epilogue(op)]
            places: list[tuple[SSAValue, Operation | None]]
            places = [(arg, block.first_op) for arg in block.args]
            places += [(result, op.next_op) for op in ops for result in op.results]
            for value, following in places:
                if isinstance(value.type, TensorType):
                    assert following is not None
                    watchers.append(watch.create([Value(value), len(self._watched)], ()))
                    block.insert_op_before(watchers[-1], following)
                    self._watched.append(value)
        return watchers

    def _see(self, x: torch.Tensor, index: int) -> Sequence[Any]:
        value = self._watched[index]
        self.values[value] = _sample(x)
        self._tolerance = max(self._tolerance, min(10 * tolerated(x.dtype), _COARSEST))
        if x.requires_grad:
            x.register_hook(lambda grad: self._see_gradient(value, grad))
        return ()

    def _see_gradient(self, value: SSAValue, grad: torch.Tensor | None) -> None:
        if grad is not None:
            self.gradients[value] = _sample(grad.to_dense())

    def has(self, count: int, sample: torch.Tensor) -> bool:
        if (candidates := self._by_count.get(count)) is None:
            return False
        distance = (candidates - sample).abs().amax(1).min()
        return bool(distance <= self._tolerance * sample.abs().max())


def _sample(x: torch.Tensor) -> tuple[int, torch.Tensor]:
    """Elements from all over the tensor, and its mean magnitude."""
    flat = (x.detach().real if x.is_complex() else x.detach()).reshape(-1)
    # An odd step does not keep to one column of a width that is a power of two.
    picked = flat[:: (len(flat) // _SAMPLES) | 1]
    sample = torch.cat((picked.double(), flat.double().abs().mean()[None]))
    return len(flat), sample.nan_to_num(0, 0, 0).cpu()


def _first_lost(old: _Samples, new: _Samples) -> list[Op]:
    chain: dict[Operation, None] = {}
    for value, sample in reversed(old.values.items()):
        if isinstance(value.owner, Op) and not new.has(*sample):
            users = list(functions.users(value))
            ends = any(user.next_op is None or boundary.is_epilogue(user) for user in users)
            if ends or any(user in chain for user in users):
                chain[value.owner] = None
    return [op for op in reversed(chain) if isinstance(op, Op) and location_of(op)][:1]


def _last_lost_gradient(old: _Samples, new: _Samples) -> list[Op]:
    chain: dict[SSAValue, None] = {}
    for value in old.values:
        if value in old.gradients and not new.has(*old.gradients[value]):
            source = value.owner
            if not isinstance(source, Op) or any(x in chain for x in source.operands):
                chain[value] = None
    last = list(chain)[-1:]
    return [op for x in last for op in functions.users(x) if isinstance(op, Op) and location_of(op)]
