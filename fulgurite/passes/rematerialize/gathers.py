"""Repeats all-gathers in backward: on every rank the same ones, at the same places.

What a rank would choose depends on its sizes, and ranks compile at different times. So the first
to choose leaves its plan in the job's store, and all follow that. They find it by what they must
have in common anyway: the kinds of their collectives, in order.
"""

import json
from collections.abc import Collection, Mapping, Sequence

from xdsl.dialects.builtin import DictionaryAttr, ModuleOp, StringAttr
from xdsl.ir import Block, Operation, SSAValue

from fulgurite.dialects.torch import collectives
from fulgurite.ir import functions
from fulgurite.ir.builder import CHECKPOINT
from fulgurite.ir.op import Op, module_of, producer
from fulgurite.passes.autodiff.joint import Joint
from fulgurite.runtime import cache
from fulgurite.runtime.collectives import agree

# On a module: the plans that it follows, by their keys in the store.
AGREED = "torch.agreed"

# For each pullback, the repeats in order. Each is the position of an all-gather among forward's
# collectives, and the number of the pullback's own collectives that come before it.
Plan = list[list[list[int]]]


def agreements_of(module: ModuleOp) -> dict[str, str]:
    found = module.attributes.get(AGREED)
    plans = found.data.items() if isinstance(found, DictionaryAttr) else ()
    return {key: plan.data for key, plan in plans if isinstance(plan, StringAttr)}


def has_repeats(agreements: Mapping[str, str]) -> bool:
    return any(any(json.loads(plan)) for plan in agreements.values())


class Gathers:
    def __init__(self, joint: Joint, budget: object) -> None:
        self._joint, self._budget, self._starts = joint, budget, _starts_in(joint.forward)
        gathers = filter(collectives.is_all_gather, self._starts)
        # Otherwise a step would have more collectives than eager's.
        self.repeatable = {x for x in gathers if budget is not None or CHECKPOINT in x.attributes}
        self._plan: Plan = [[] for _ in joint.pullbacks]

    def agree_on(self, saved: Collection[SSAValue]) -> bool:
        """Propose the repeats that `saved` calls for. False if another plan has been made."""
        if not self.repeatable:
            return True
        own = [self._proposal(block, saved) for block in self._joint.pullbacks]
        kinds = [[op.name for op in _starts_in(block)] for block in self._joint.blocks]
        choices = [op in self.repeatable for op in self._starts]
        key = "gathers_" + cache.digest(repr((self._budget, kinds, choices)))
        plan, module = agree(key, json.dumps(own)), module_of(self._joint.func)
        plans = agreements_of(module) | {key: plan}
        module.attributes[AGREED] = DictionaryAttr({x: StringAttr(y) for x, y in plans.items()})
        self._plan = json.loads(plan)
        self.repeatable = {self._starts[index] for repeats in self._plan for index, _ in repeats}
        return self._plan == own

    def _proposal(self, block: Block, saved: Collection[SSAValue]) -> list[list[int]]:
        """Each comes as late as it can, so that backward holds few results at once."""
        readers, repeats, count = self._first_readers(block, saved), list[list[int]](), 0
        for op in block.ops:
            repeats += sorted([self._starts.index(x), count] for x in readers.get(op, ()))
            count += collectives.is_start(op)
        return repeats

    def _first_readers(
        self, block: Block, saved: Collection[SSAValue]
    ) -> dict[Operation, list[Op]]:
        """The all-gathers from which each op is the first to need something recomputed."""
        found, seen = dict[Operation, list[Op]](), set(saved)
        for op in block.ops:
            waiting = list(op.operands)
            while waiting:
                source = producer(x := waiting.pop())
                if x not in seen and source is not None and source.parent is not block:
                    seen.add(x)
                    waiting += source.operands
                    if collectives.is_start(source):
                        found.setdefault(op, []).append(source)
        return found

    def places(self, block: Block, saved: Collection[SSAValue]) -> dict[Operation, list[Op]]:
        """The all-gathers to repeat just before each op: its first reader, if the plan allows."""
        ops, readers = list(block.ops), self._first_readers(block, saved)
        needed_at = {x: at for at, op in enumerate(ops) for x in readers.get(op, ())}
        bounds = [-1, *(at for at, op in enumerate(ops) if collectives.is_start(op)), len(ops) - 1]
        places, latest = dict[Operation, list[Op]](), len(ops)
        for index, count in reversed(self._plan[self._joint.pullbacks.index(block)]):
            gather = self._starts[index]
            latest = min(latest, bounds[count + 1], needed_at.get(gather, latest))
            latest = max(latest, bounds[count] + 1)
            places.setdefault(ops[latest], []).insert(0, gather)
        return places

    def operands(self) -> list[SSAValue]:
        """What backward has to send, whether or not this rank has a use for the results."""
        return [x for op in self._starts if op in self.repeatable for x in op.operands]


def _starts_in(block: Block) -> Sequence[Op]:
    return list(filter(collectives.is_start, functions.ops_of(block)))
