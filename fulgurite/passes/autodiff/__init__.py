"""Reverse-mode differentiation, as a rewrite that follows `grad` in the types."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from fulgurite.dialects.torch import autograd, boundary, outlining
from fulgurite.dialects.torch.outlining import erase_unused_functions
from fulgurite.ir import functions
from fulgurite.ir.builder import Builder
from fulgurite.ir.contracts import Property
from fulgurite.ir.literals import FunctionRef
from fulgurite.ir.op import Op, producer
from fulgurite.ir.types import TensorType, has_grad, is_static
from fulgurite.ir.value import Value
from fulgurite.passes.autodiff.escaping import Escaping
from fulgurite.passes.autodiff.partition import Split, add_forward
from fulgurite.passes.autodiff.reference import add_reference
from fulgurite.passes.autodiff.saved_by_eager import mark_what_eager_saves
from fulgurite.passes.autodiff.vjp import Sweep


def _undifferentiated(module: ModuleOp) -> Op | None:
    """An op of @main that PyTorch's autograd would have to differentiate."""
    mains = (func for func in functions.functions(module) if func.sym_name.data == "main")
    ops = (op for main in mains for op in boundary.computation(main))
    computing = (op for op in ops if op.operator not in (autograd.attach, autograd.history))
    return next((op for op in computing if any(map(has_grad, op.result_types))), None)


@dataclass(frozen=True)
class Autodiff(ModulePass):
    """Split @main into a forward function, and a backward function for each autograd node.

    Ops that reach the same set of outputs form one node. So an output that is not used costs
    nothing in backward, and what it alone depends on gets no gradient.
    """

    name = "autodiff"
    establishes = Property("no op is left to differentiate", _undifferentiated)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        main = functions.lookup(op, "main")
        outlining.inline(op)
        ops = boundary.computation(main)
        done = any(each.operator is autograd.call for each in ops)
        if not done and any(has_grad(type) for each in ops for type in each.result_types):
            _differentiate(op, main)


def _differentiate(module: ModuleOp, main: FuncOp) -> None:
    visible = Escaping(main)
    outputs = _outputs(module, main)
    ops = boundary.computation(main)
    forward, in_forward = add_forward(module, main, ops, outputs)
    sweep = Sweep(module, in_forward)
    nodes = sweep.run(ops, outputs, main.args, visible.viewed_outputs())
    backwards = [functions.add_function(module, "backward", node.block) for node in nodes]
    reference, needed = add_reference(module, main, ops, nodes)

    with Builder(module, ops[0]):
        arguments = [_name(forward), list(map(Value, main.args))]
        tape = autograd.tape(_name(reference), list(map(Value, needed)))
        call = autograd.call.emit(arguments, forward.function_type.outputs.data)
        data: dict[SSAValue, SSAValue] = dict(zip(outputs, call.results, strict=True))
        linked: dict[SSAValue, SSAValue] = {arg: visible.before_writes(arg) for arg in main.args}
        attached, index = {}, 0
        for node, backward in zip(nodes, backwards, strict=True):
            seeds = [sweep.seeds.get(value) for value in node.outputs]
            values = [None if seed is None else Value(data[seed]) for seed in seeds]
            inputs = [
                Value(visible.tensor(x, sweep.seeds.get(x)) or linked[x]) for x in node.inputs
            ]
            types = [value.type for value in node.outputs]
            op = autograd.attach.emit([_name(backward), values, inputs, [], tape, index], types)
            linked.update(zip(node.outputs, op.results, strict=True))
            data.update((s, r) for s, r in zip(seeds, op.results, strict=True) if s is not None)
            attached[backward], index = op, index + len(node.outputs) + len(node.inputs)
    for output, value in data.items():
        output.replace_all_uses_with(value)
    for op in reversed(ops):
        if not any(is_static(r.type) and r.first_use is not None for r in op.results):
            main.body.block.erase_op(op)

    split = Split(module, call, attached)
    split.close()
    mark_what_eager_saves(split, main)
    erase_unused_functions(module)


def _name(func: FuncOp) -> FunctionRef:
    return FunctionRef(func.sym_name.data)


def _outputs(module: ModuleOp, main: FuncOp) -> list[SSAValue]:
    """What the end of @main uses of the computation, with each tensor a `torch.result`."""
    computed = set(boundary.computation(main))
    ending = [op for op in main.body.block.ops if op not in computed]
    results: dict[SSAValue, SSAValue] = {}
    for op in ending:
        for index, operand in enumerate(op.operands):
            source = producer(operand)
            if source is None or source not in computed or is_static(operand.type):
                continue
            if operand not in results:
                results[operand] = operand
                if isinstance(operand.type, TensorType) and source.operator is not boundary.result:
                    with Builder(module, ending[0]):
                        results[operand] = boundary.result(Value(operand)).ssa
            op.operands[index] = results[operand]
    return list(results.values())
