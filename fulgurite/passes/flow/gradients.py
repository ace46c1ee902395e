"""The gradient of a branch is a branch, and that of a loop is a scan in the other direction.

The new region starts as a copy of the old, with the ops of its gradient added. It then takes the
residuals as arguments, and keeps of the copy what is still read. So it can be differentiated again.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
from xdsl.ir import Attribute, Block, SSAValue

from fulgurite.capture.formulas import Formulas
from fulgurite.dialects.torch import flow
from fulgurite.dialects.torch.aten import zeros
from fulgurite.dialects.torch.autograd import detach
from fulgurite.ir import functions
from fulgurite.ir.builder import Builder, current_builder
from fulgurite.ir.errors import Unsupported
from fulgurite.ir.op import Effect, Op, source_line
from fulgurite.ir.types import has_grad
from fulgurite.ir.value import Value
from fulgurite.passes.autodiff.inner import pull_back
from fulgurite.passes.autodiff.rules import THROUGH_REGIONS, Partials, accumulated
from fulgurite.passes.flow.pruning import without_unused_arguments
from fulgurite.passes.flow.residuals import residuals_of


@attrs.frozen
class _Gradient:
    """That of one op. It takes what `THROUGH_REGIONS` describes."""

    op: Op
    cotangents: Sequence[Value | None]
    read: Callable[[SSAValue], SSAValue]
    is_wanted: Callable[[SSAValue], bool]
    formulas: Formulas

    def partials(self) -> Partials:
        return self._of_cond() if self.op.operator is flow.cond else self._of_loop()

    def _of_cond(self) -> Partials:
        op, invariants = self.op, flow.operands_of(self.op).invariants
        bodies, seeded = flow.bodies_of(op), self._seeded(0)
        wrt = [at for at, x in enumerate(invariants) if self.is_wanted(x.ssa)]
        # Each branch takes the residuals of both.
        kept = {x: at for body in bodies for x, at in _positions_of_residuals(op, body).items()}
        blocks: list[Block] = []
        for body in bodies:
            blocks.append(block := Block(arg_types=body.arg_types))
            known = {x: _add(block, x.type) for x in kept} | _pairs(body.args, block.args)
            given = {at: self._add_cotangent(block, op.results[at]) for at in seeded}
            self._pull_back(body, block, known, given, [body.args[at] for at in wrt], {})
        read = (*invariants, *(op.values[at] for at in kept.values()))
        operands = [*map(self._read, read), *seeded.values()]
        fitted = _fitted(flow.Operands((), (), operands), blocks)
        new = flow.emit(flow.cond, [self._read(op.arguments[0]), fitted.invariants], blocks)
        return zip((invariants[at].ssa for at in wrt), new.values, strict=True)

    def _of_loop(self) -> Partials:
        op, operands, (body,) = self.op, flow.operands_of(self.op), flow.bodies_of(self.op)
        if self.formulas.create_graph and flow.trip_count(op) is None:
            raise Unsupported(f"{source_line(op)}: a while_loop has no compiled second derivative")
        args, yielded = operands.split(body.args), functions.terminator(body).operands
        given = _pairs(body.args, operands.flat)
        carried = [x for x in args.carries if has_grad(x.type)]
        summed = [x for x in args.invariants if self.is_wanted(given[x].ssa)]
        mapped = [x for x in args.xs if self.is_wanted(given[x].ssa)]
        seeded, kept = self._seeded(len(args.carries)), _positions_of_residuals(op, body)

        block = Block()
        cotangents = {x.index: self._add_cotangent(block, x) for x in carried}
        sums = {x: self._add_cotangent(block, x) for x in summed}
        known = {x: _add(block, x.type) for x in (*kept, *args.xs)}
        cotangents |= {at: self._add_cotangent(block, yielded[at]) for at in seeded}
        known |= {x: _add(block, x.type) for x in args.invariants}
        self._pull_back(body, block, known, cotangents, wrt := [*carried, *summed, *mapped], sums)

        carries = [self.cotangents[x.index] or zeros(x.type) for x in carried]
        carries += (zeros(x.type) for x in summed)
        xs = [*map(self._read, (*(op.values[at] for at in kept.values()), *operands.xs))]
        invariants = list(map(self._read, operands.invariants))
        fitted = _fitted(flow.Operands(carries, [*xs, *seeded.values()], invariants), [block])
        reverse = op.operator is flow.while_loop or not op.argument("reverse")
        new = flow.emit(flow.scan, [*fitted, reverse], [block])
        return zip((given[x].ssa for x in wrt), new.values, strict=True)

    def _read(self, x: Value) -> Value:
        return Value(self.read(x.ssa))

    def _seeded(self, first: int) -> dict[int, Value]:
        return {at: x for at, x in enumerate(self.cotangents) if at >= first and x is not None}

    def _add_cotangent(self, block: Block, primal: SSAValue) -> Value:
        arg = _add(block, Value(primal).type.replace(grad=self.formulas.create_graph))
        arg.name_hint = "grad"
        return Value(arg)

    def _pull_back(
        self,
        body: Block,
        block: Block,
        known: Mapping[SSAValue, SSAValue],
        cotangents: Mapping[int, Value],
        wrt: Sequence[SSAValue],
        sums: Mapping[SSAValue, Value],
    ) -> None:
        """Let `block` yield the gradients of `wrt`, each added to what `sums` has for it.

        `known` has its argument for each value of the body that need not be computed.
        """
        module = current_builder().module
        copies: dict[SSAValue, SSAValue] = {x: known[x] for x in body.args}
        block.add_ops(forward := [op.clone(copies) for op in body.ops])
        end, formulas = forward.pop(), self.formulas
        seeded = [at for at in cotangents if has_grad(end.operands[at].type)]
        outputs = [Value(end.operands[at]) for at in seeded]
        inputs, given = [Value(copies[x]) for x in wrt], [cotangents[at] for at in seeded]
        scratch = functions.add_function(module, "scratch", block)  # Rules look for the module.
        try:
            found = pull_back(
                module, end, outputs, inputs, given, formulas.create_graph, formulas=formulas
            )
            with Builder(module, end):
                for at, (x, partial) in enumerate(zip(wrt, found, strict=True)):
                    total = sums.get(x) if partial is None else accumulated(sums.get(x), partial)
                    found[at] = total or zeros(Value(x).type)
            flow.end_block(block, (x.ssa for x in filter(None, found)))
            for x in (x for x in known if x in copies and copies[x] is not known[x]):
                copies[x].replace_all_uses_with(known[x])
            self._erase_unread(block, set(forward))
        finally:
            scratch.body.detach_block(block)
            module.body.block.erase_op(scratch)

    def _erase_unread(self, block: Block, forward: set[Any]) -> None:
        for op in reversed(functions.ops_of(block)):
            is_pure, is_read = op.effect is Effect.NONE, any(y.first_use for y in op.results)
            if not is_read and (is_pure or op in forward):
                block.erase_op(op)
            elif not is_pure and op in forward:
                line, name = source_line(op), self.op.name
                raise Unsupported(f"{line}: the gradient of {name} would run {op.name} again")


def _pairs(keys: Sequence[SSAValue], values: Sequence[Any]) -> dict[SSAValue, Any]:
    return dict(zip(keys, values, strict=False))


def _add(block: Block, type: Attribute) -> SSAValue:
    return block.insert_arg(type, len(block.args))


def _positions_of_residuals(op: Op, body: Block) -> dict[SSAValue, int]:
    yielded = functions.terminator(body).operands
    positions = {x: at for at, x in enumerate(yielded)}  # Of two the last, which is no carry's.
    return {x: positions[x] for x in residuals_of(op, body)}


def _fitted(operands: flow.Operands, blocks: Sequence[Block]) -> flow.Operands:
    """Those that a region reads. One that it cannot be differentiated by has no `grad`."""
    operands = without_unused_arguments(operands, blocks)
    pairs = zip(operands.flat, blocks[0].args, strict=True)
    return operands.split(x if has_grad(arg.type) else detach(x) for x, arg in pairs)


for _operator in (flow.cond, flow.while_loop, flow.scan):
    THROUGH_REGIONS[_operator] = lambda *given: _Gradient(*given).partials()
