"""The walk from outputs to arguments that emits the ops of backward."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from fulgurite.capture.formulas import Formulas
from fulgurite.dialects.torch import autograd, control
from fulgurite.dialects.torch.aten import aten, zeros
from fulgurite.ir import foreign
from fulgurite.ir.builder import Builder, Provenance, current_builder
from fulgurite.ir.errors import InvalidIR
from fulgurite.ir.op import Op, argument_for, producer, source_line
from fulgurite.ir.operator import GRADIENTS
from fulgurite.ir.types import has_grad, without_grad
from fulgurite.ir.value import Value, tensor_type_of

# A set of outputs, as bits. The `reach` of an op is the set of those that depend on it.
OutputSet = int


@attrs.define(eq=False)
class Node:
    """The ops that reach one set of outputs, and the block of their pullback."""

    block: Block = attrs.Factory(Block)
    ops: list[Op] = attrs.Factory(list)
    # The values whose gradients come in, in the order of the block's arguments.
    outputs: list[SSAValue] = attrs.Factory(list)
    # The gradients that go out, by their values.
    inputs: dict[SSAValue, Value] = attrs.Factory(dict)


class Backpropagation:
    def __init__(
        self, module: ModuleOp, in_forward: Mapping[SSAValue, SSAValue], formulas: Formulas
    ) -> None:
        """`in_forward` gives, for each value, the one without `grad` that backward reads."""
        self._module, self._in_forward, self._formulas = module, in_forward, formulas
        self._nodes: defaultdict[OutputSet, Node] = defaultdict(Node)
        # The partial cotangent that each node has summed for a value. A missing one is zero.
        self._partials: defaultdict[SSAValue, dict[OutputSet, Value]] = defaultdict(dict)
        # For a value that the caller sees, its `torch.result`.
        self.seeds: dict[SSAValue, SSAValue] = {}

    def run(
        self,
        ops: Sequence[Op],
        outputs: Sequence[SSAValue],
        arguments: Sequence[SSAValue],
        views: Mapping[SSAValue, SSAValue | None],
        *,
        as_one_node: bool = False,
    ) -> list[Node]:
        """The nodes, each before those that take its outputs.

        PyTorch's autograd takes the gradient of each of `views` on, to the output that it views.
        """
        for output in outputs:
            if has_grad(output.type):
                self._add_seed(output)
        bits = {value: 1 if as_one_node else 1 << index for index, value in enumerate(self.seeds)}
        seed_of = {output: value for value, output in self.seeds.items()}
        for op in reversed(ops):
            reach = 0
            for result in op.results:
                if result in views and result not in self.seeds:
                    if (base := views[result]) is not None and base in seed_of:
                        for reached in self._partials[result]:
                            bits[seed_of[base]] |= reached
                    self._return_partials(result)
                for reached in (bits.get(result, 0), *self._partials.get(result, ())):
                    reach |= reached
            if reach:
                self._differentiate(op, reach)
        for argument in arguments:
            self._return_partials(argument)
        nodes = [self._nodes[reach] for reach in sorted(self._nodes, key=lambda r: -r.bit_count())]
        for node in nodes:
            node.block.add_op(control.yield_.create([list(node.inputs.values())], ()))
        return nodes

    def _add_seed(self, output: SSAValue) -> None:
        result = producer(output)
        assert result is not None
        # The output is the value itself, so that hooks on it see every use of it.
        value = result.operands[0]
        is_available = producer(value) is not None and value not in self.seeds
        self.seeds[value if is_available else output] = output

    def _return_partials(self, value: SSAValue) -> bool:
        """Let each node that has a partial cotangent of it return that. False if none has."""
        partials = self._partials.pop(value, {})
        for reach, partial in partials.items():
            self._nodes[reach].inputs[value] = partial
        return bool(partials)

    def _differentiate(self, op: Op, reach: OutputSet) -> None:
        node = self._nodes[reach]
        node.ops.append(op)
        with Builder(self._module, node.block) as builder:
            builder.provenance = Provenance.in_backward(op)
            cotangents = [self._cotangent(result, node, reach) for result in op.results]
            for operand, grad in self._gradients(op, cotangents):
                if grad is not None and has_grad(operand.type):
                    grad = autograd.fit_gradient(grad, tensor_type_of(operand))
                    partials = self._partials[operand]
                    partials[reach] = _add(partials.get(reach), grad)

    def _cotangent(self, result: SSAValue, node: Node, reach: OutputSet) -> Value | None:
        own = self._partials[result].pop(reach, None)
        if not self._return_partials(result) and result not in self.seeds:
            return own
        node.outputs.append(result)
        incoming = node.block.insert_arg(without_grad(result.type), len(node.block.args))
        incoming.name_hint = "grad"
        return _add(own, Value(incoming))

    def _gradients(
        self, op: Op, cotangents: Sequence[Value | None]
    ) -> Iterator[tuple[SSAValue, Value | None]]:
        if op.operator is autograd.attach:
            return self._inline_backward(op, cotangents)
        if isinstance(op, foreign.ForeignOp):
            foreign.require_gradient(op)
        forward = self._in_forward
        if rule := GRADIENTS.get(op.name):
            outs = [Value(forward[result]) for result in op.results]
            leading = (
                (cotangents[0], outs[0]) if len(outs) == 1 else (tuple(cotangents), tuple(outs))
            )
            try:
                grads = rule(*leading, *op.substitute(lambda x: argument_for(forward[x])))
            except InvalidIR as error:
                raise InvalidIR(
                    f"{source_line(op)}: in the gradient of {op.name}, {error}"
                ) from None
            if grads is not NotImplemented:
                grads = grads if isinstance(grads, tuple) else (grads,)
                return _pair_up(op.substitute(lambda operand: operand), grads)
        values = [forward[value] for value in (*op.operands, *op.results)]
        recorded = self._formulas.emit(op, values, cotangents)
        return ((op.operands[index], grad) for index, grad in recorded.items())

    def _inline_backward(
        self, op: Op, cotangents: Sequence[Value | None]
    ) -> Iterator[tuple[SSAValue, Value]]:
        block = autograd.callee(op, self._module).body.block
        saved = [self._in_forward[value.ssa] for value in op.argument("saved")]
        given = [(c or zeros(y.type)).ssa for c, y in zip(cotangents, op.values, strict=True)]
        grads = current_builder().inline(block, dict(zip(block.args, saved + given, strict=True)))
        return zip((x.ssa for x in op.argument("inputs")), map(Value, grads), strict=True)


def _add(total: Value | None, partial: Value) -> Value:
    if total is None:
        return partial
    return aten("add.Tensor").emit([total, partial, 1], [partial.type]).values[0]


def _pair_up(arguments: Sequence[Any], grads: Sequence[Any]) -> Iterator[tuple[SSAValue, Any]]:
    for argument, grad in zip(arguments, grads, strict=False):
        if isinstance(argument, SSAValue):
            yield argument, grad
        elif isinstance(argument, tuple) and grad is not None:
            yield from _pair_up(argument, grad)
