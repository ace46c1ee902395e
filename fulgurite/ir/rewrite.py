"""The one driver of local rewrites, for our passes and for users'.

A pattern is called as `pattern(op, *arguments)`, with a builder before the op. It returns a value
for each result of the op, a `Subgraph` to replace more than that op, or None to leave it.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple, TypeAlias, cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation

from fulgurite.ir import foreign, functions
from fulgurite.ir.builder import Builder
from fulgurite.ir.errors import InvalidIR, PassFailed
from fulgurite.ir.op import Op, location_of
from fulgurite.ir.op_verifier import type_mismatch
from fulgurite.ir.operator import Operator, Rule
from fulgurite.ir.value import OPERATORS, Value

# The patterns of an operator are tried in order, until one applies.
Patterns: TypeAlias = Mapping[Operator, Sequence[Rule]]

# How long a chain of rewrites may be, and how often a block may be visited.
MAX_ROUNDS = 100


class Subgraph(NamedTuple):
    """Several ops, of which the pattern's own is the last, and what replaces their results.

    The new values must not follow from the old ones, whose `dependents` move behind them.
    """

    ops: Set[Op]
    old: Sequence[Value]
    new: Sequence[Value]


def apply_patterns(module: ModuleOp, patterns: Patterns) -> None:
    """Rewrite every function, and the regions in it, until no pattern applies."""
    foreign.wrap_all(module, patterns)
    for func in functions.functions(module):
        Rewriter(module, patterns).settle(func.body.block)


def replace(op: Op, values: Value | Sequence[Value | None]) -> None:
    """Use `values` in place of the op's results, and erase it. Their types must be the same.

    None may stand for a result that nothing uses.
    """
    _replace_uses(op, op.values, values)
    assert op.parent is not None
    op.parent.erase_op(op)


def _replace_uses(op: Op, old: Sequence[Value], values: Any) -> None:
    given: Any = values if isinstance(values, tuple | list) else [values]
    if len(given) == len(old):
        kept = [index for index, y in enumerate(old) if given[index] is not None or y.ssa.first_use]
        given, old = (cast(Any, [side[index] for index in kept]) for side in (given, old))
    with Builder.before(op) as builder:
        if not all(isinstance(value, Value) for value in given):
            problem = f"must be values, got {values!r}"
        elif any(value.ssa.owner is op for value in given):
            problem = "cannot be its own result"
        else:
            types, wanted = ([value.ssa.type for value in side] for side in (given, old))
            difference = type_mismatch(types, wanted, builder.facts)
            problem = difference and f"is {difference}"
        if problem:
            raise InvalidIR(f"the replacement for {op.name} {problem}", location_of(op))
        for new, result in zip(given, old, strict=True):
            if new.ssa.type != result.ssa.type:  # Equal sizes may be written differently.
                name = "prim.reshape" if op.name.startswith("prim.") else "torch.aten.view.default"
                (new,) = OPERATORS[name].emit([new, result.shape], [result.type]).values
            result.ssa.replace_all_uses_with(new.ssa)


def span_of(ops: Collection[Op], last: Op) -> list[Operation]:
    """The ops of a block from the first of `ops` to `last`. Empty if one of them comes later."""
    span, missing, op = list[Operation](), len(ops), last
    while missing and op is not None:
        span.append(op)
        missing, op = missing - (op in ops), op.prev_op
    return [] if missing else span[::-1]


def dependents(values: Iterable[Value], ops: Sequence[Operation]) -> list[Operation]:
    """Those of `ops` that follow from the values."""
    reached, found = {value.ssa for value in values}, list[Operation]()
    for op in ops:
        if any(x in reached for inner in op.walk() for x in inner.operands):
            reached.update(op.results)
            found.append(op)
    return found


def _replace_subgraph(subgraph: Subgraph, last: Op, block: Block) -> None:
    span = span_of(subgraph.ops, last)
    moved = dependents(subgraph.old, span[:-1])
    _replace_uses(last, subgraph.old, subgraph.new)
    for op in moved:
        op.detach()
        block.insert_op_before(op, last)
    for op in reversed(span):
        if op in subgraph.ops and all(y.first_use is None for y in op.results):
            block.erase_op(op)


class Rewriter:
    def __init__(self, module: ModuleOp, patterns: Patterns) -> None:
        self._module, self._patterns = module, patterns
        # For each op that a pattern made, the length of the chain of rewrites behind it.
        self._rounds: dict[Operation, int] = {}
        # The pattern that applied last, and its op.
        self._last: tuple[Rule, Op] | None = None

    def settle(self, block: Block) -> bool:
        """Rewrite a block until no pattern applies, and say whether any did."""
        for rounds in range(MAX_ROUNDS):
            if not self._visit(block):
                return rounds > 0
            functions.erase_dead_ops(block)
        raise self._endless()

    def _visit(self, block: Block) -> bool:
        op, changed = block.first_op, False
        while op is not None:
            if isinstance(op, Op):
                patterns = self._patterns.get(op.operator)
                if patterns and (following := self._apply_any(patterns, op, block)):
                    changed, op = True, following
                    continue
                for region in op.regions:
                    changed |= self.settle(region.block)
            op = op.next_op
        return changed

    def _apply_any(self, patterns: Sequence[Rule], op: Op, block: Block) -> Operation | None:
        arguments = op.arguments
        try:
            with Builder(self._module, op):
                attempts = (self._apply(pattern, op, arguments, block) for pattern in patterns)
                return next(filter(None, attempts), None)
        except InvalidIR as error:
            raise error.at(location_of(op)) from error.__cause__

    def _apply(
        self, pattern: Rule, op: Op, arguments: Sequence[Any], block: Block
    ) -> Operation | None:
        """If it applies, the op to visit next: a new one, so that a cycle cannot multiply."""
        before, made = op.prev_op, []
        values = pattern(op, *arguments)
        if op.parent is None or (before is not None and before.parent is None):
            message = f"{pattern.__name__} must return the replacement, not erase the op"
            raise PassFailed(f"{message} or the one before it", location_of(op))
        new = op.prev_op
        while new is not None and new is not before:
            made.append(new)
            new = new.prev_op
        if values is None:
            for new in made:
                block.erase_op(new)
            return None
        if any(operand.owner is op for new in made for operand in new.operands):
            raise InvalidIR(f"the replacement for {op.name} cannot use its result", location_of(op))
        self._last, rounds = (pattern, op), self._rounds.get(op, 0) + 1
        if rounds > MAX_ROUNDS:
            raise self._endless()
        self._rounds.update(dict.fromkeys((inner for new in made for inner in new.walk()), rounds))
        following = made[-1] if made else op.next_op
        if isinstance(values, Subgraph):
            _replace_subgraph(values, op, block)
        else:
            replace(op, values)
        return following

    def _endless(self) -> PassFailed:
        assert self._last is not None
        pattern, op = self._last
        return PassFailed(
            f"the rewrite {pattern.__name__} never settles: it still replaces {op.name} "
            f"after {MAX_ROUNDS} rounds; return None for what it has made itself",
            location_of(op),
        )
