"""The walk from outputs to arguments that emits the ops of backward."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import attrs
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from fulgurite.capture.formulas import Formulas
from fulgurite.dialects.torch import control
from fulgurite.dialects.torch.aten import Aten, aten, zeros
from fulgurite.dialects.torch.library import is_custom
from fulgurite.ir.builder import Builder, Provenance
from fulgurite.ir.interfaces import made_by
from fulgurite.ir.op import Op, producer
from fulgurite.ir.types import has_grad, without_grad
from fulgurite.ir.value import Value
from fulgurite.passes.autodiff.rules import Rules, accumulated

# A set of outputs, as bits. The `reach` of an op is the set of those that depend on it.
OutputSet = int


class _Stretches:
    """Parts the ops around each hooked value, as they are met from the last to the first.

    The engine runs the latest node first. So with no node in two stretches, a hook runs after the
    gradients of all later ops and before those of all earlier ones, as in eager.
    """

    def __init__(self, first_bit: int) -> None:
        self._first_bit, self._count, self._awaited = first_bit, 0, 0

    def mark(self, reach: OutputSet, own: Sequence[OutputSet]) -> OutputSet:
        """`reach` with a bit for each stretch so far. `own` has those of an op's hooked results."""
        if own or (reach and self._awaited and not reach & self._awaited):
            self._count, self._awaited = self._count + 1, max(own, default=0)
        return reach and reach | ((1 << self._count) - 1) << self._first_bit

    def order(self, reach: OutputSet) -> tuple[int, int]:
        return -(reach >> self._first_bit), -reach.bit_count()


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
        self._module, self._rules = module, Rules(formulas, in_forward.__getitem__)
        self._nodes: defaultdict[OutputSet, Node] = defaultdict(Node)
        # The partial cotangent that each node has summed for a value. A missing one is zero.
        self._partials: defaultdict[SSAValue, dict[OutputSet, Value]] = defaultdict(dict)
        # Symbolic zeros. Unlike a missing cotangent, each gives a parameter zeros, and not None.
        self._zeros: set[Value] = set()
        # For a value that the caller sees, its `torch.result`.
        self.seeds: dict[SSAValue, SSAValue] = {}
        # Those values, and the others that have a hook.
        self._ends: set[SSAValue] = set()

    def run(
        self,
        ops: Sequence[Op],
        outputs: Sequence[SSAValue],
        arguments: Sequence[SSAValue],
        views: Mapping[SSAValue, SSAValue | None],
        hooked: Collection[SSAValue] = (),
        *,
        as_one_node: bool = False,
    ) -> list[Node]:
        """The nodes, each before those that take its outputs.

        PyTorch's autograd takes the gradient of each of `views` on, to the output that it views.
        It also sums that of each value that is `hooked`, which the caller need not see.
        """
        for output in outputs:
            if has_grad(output.type):
                self._add_seed(output)
        self._ends = {*self.seeds, *(x for x in hooked if x not in views)}
        ends = dict.fromkeys(x for x in (*self.seeds, *hooked) if x in self._ends)
        bits = {value: 1 if as_one_node else 1 << index for index, value in enumerate(ends)}
        stretches, own_bits = _Stretches(len(bits)), bits.copy()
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
            if hooked:
                own = [own_bits.get(y, 0) for y in op.results if y in hooked]
                reach = stretches.mark(reach, own)
            if reach:
                self._differentiate(op, reach)
        for argument in arguments:
            self._return_partials(argument)
        nodes = [self._nodes[reach] for reach in sorted(self._nodes, key=stretches.order)]
        for node in nodes:
            node.block.add_op(control.yield_.create([list(node.inputs.values())], ()))
        return nodes

    @property
    def has_zeros(self) -> bool:
        return bool(self._zeros)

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
            are_zeros = self._zeros.issuperset(filter(None, cotangents)) and _is_atens(op)
            for operand, partial in self._partials_of(op, cotangents, reach):
                if are_zeros or _is_flat(op, partial):
                    self._zeros.add(partial := zeros(partial.type))
                partials = self._partials[operand]
                if (total := partials.get(reach)) is None or total in self._zeros:
                    partials[reach] = partial
                elif partial not in self._zeros:
                    partials[reach] = accumulated(total, partial)

    def _partials_of(
        self, op: Op, cotangents: Sequence[Value | None], reach: OutputSet
    ) -> Sequence[tuple[SSAValue, Value]]:
        return self._rules.partials(op, cotangents)

    def _cotangent(self, result: SSAValue, node: Node, reach: OutputSet) -> Value | None:
        own = self._partials[result].pop(reach, None)
        if not self._return_partials(result) and result not in self._ends:
            return own
        node.outputs.append(result)
        incoming = node.block.insert_arg(without_grad(result.type), len(node.block.args))
        incoming.name_hint = "grad"
        return accumulated(own, Value(incoming))


def _is_atens(op: Op) -> bool:
    """A user's backward may give something for a cotangent of zeros."""
    return isinstance(op.operator, Aten) and not is_custom(op)


def _is_flat(op: Op, partial: Value) -> bool:
    """Whether it is the second derivative of a piecewise linear op, such as a ReLU."""
    is_derivative = _is_atens(op) and ("_backward." in op.name or op.operator is aten("sgn"))
    return is_derivative and made_by(partial, aten("zeros_like"), aten("zeros")) is not None
