"""The function from which gradients of gradients come."""

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, SSAValue

from fulgurite.dialects.torch.aten import aten
from fulgurite.ir import functions
from fulgurite.ir.builder import Builder
from fulgurite.ir.op import Op, producer
from fulgurite.ir.value import Value
from fulgurite.passes.autodiff.vjp import Node


def add_reference(
    module: ModuleOp, main: FuncOp, ops: Sequence[Op], nodes: Sequence[Node]
) -> tuple[FuncOp, Sequence[SSAValue]]:
    """The computation as it is now, for gradients of gradients, and the arguments that it needs.

    Each node reads its inputs through aliases of its own. Differentiating by those gives the
    node's share of a gradient, even where one input was computed from another.
    """
    block = Block(arg_types=[arg.type for arg in main.args])
    mapping: dict[SSAValue, SSAValue] = dict(zip(main.args, block.args, strict=True))
    owner = {op: node for node in nodes for op in node.ops}
    outputs = {value for node in nodes for value in node.outputs}
    aliases: dict[tuple[Node, SSAValue], SSAValue] = {}

    def outside(value: SSAValue) -> SSAValue:
        """A view that is an input, made anew: the same node may hold the op that makes it."""
        op = producer(value)
        if op is None or not op.operator.is_view or value in outputs:
            return mapping[value]
        copies = {x: outside(x) for x in op.operands}
        block.add_op(op.clone(copies))
        return copies[value]

    def read(node: Node | None, value: SSAValue) -> SSAValue:
        if node is None or value not in node.inputs:
            return mapping[value]
        if (node, value) not in aliases:
            (alias,) = aten("alias").emit([Value(outside(value))], [value.type]).results
            aliases[node, value] = alias
        return aliases[node, value]

    with Builder(module, block):
        for op in ops:
            operands = [read(owner.get(op), operand) for operand in op.operands]
            block.add_op(copy := op.clone(mapping))
            copy.operands = operands
    returned = [
        value
        for node in nodes
        for value in (*(mapping[y] for y in node.outputs), *(aliases[node, x] for x in node.inputs))
    ]
    block.add_op(ReturnOp(*returned))
    functions.erase_dead_ops(block)
    for op in functions.ops_of(block):
        _drop_running_statistics(module, op)
    needed = [arg for arg in main.args if mapping[arg].first_use is not None]
    for arg in reversed(block.args):
        if arg.first_use is None:
            block.erase_arg(arg)
    return functions.add_function(module, "reference", block, reference=True), needed


def _drop_running_statistics(module: ModuleOp, op: Op) -> None:
    """No gradient depends on them, and the tape would have to copy them at every call."""
    updates = ("_native_batch_norm_legit", "_native_batch_norm_legit_functional")
    if op.operator not in [*map(aten, updates)] or not op.argument("training"):
        return
    if all(result.first_use is None for result in op.results[3:]):
        x, weight, bias, _, _, *rest = op.arguments
        with Builder(module, op):
            operator = aten("_native_batch_norm_legit.no_stats")
            plain = operator.emit([x, weight, bias, *rest], op.result_types[:3])
        functions.replace_op(op, [*plain.results, *op.results[3:]])
