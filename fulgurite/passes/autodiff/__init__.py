"""Reverse-mode differentiation, as a rewrite that follows `grad` in the types."""

import itertools
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from fulgurite.dialects.torch import autograd, boundary
from fulgurite.dialects.torch.outlining import erase_unused_functions
from fulgurite.ir import calls, functions
from fulgurite.ir.builder import Builder
from fulgurite.ir.calls import reference_to
from fulgurite.ir.contracts import Property
from fulgurite.ir.op import Op, producer
from fulgurite.ir.types import TensorType, has_grad, is_static
from fulgurite.ir.value import Value
from fulgurite.passes.autodiff.backpropagation import Node
from fulgurite.passes.autodiff.custom_functions import keep_as_references
from fulgurite.passes.autodiff.escaping import Escaping
from fulgurite.passes.autodiff.hooks import Sites
from fulgurite.passes.autodiff.inner import expand_inner_gradients, has_inner_gradients
from fulgurite.passes.autodiff.joint import Joint
from fulgurite.passes.autodiff.partition import Partitioned, copy_forward
from fulgurite.passes.autodiff.recovery import suffice
from fulgurite.passes.autodiff.reference import add_reference
from fulgurite.passes.autodiff.saved_by_eager import mark_what_eager_saves
from fulgurite.passes.autodiff.steps import is_partitioned_step, partition_step, step_gradients
from fulgurite.passes.autodiff.through_calls import (
    ThroughCalls,
    flatten_for_nodes,
    inline_single_calls,
)
from fulgurite.passes.expansion import expand_for_gradients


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
        flatten_for_nodes(op, main)
        if is_partitioned_step(main):
            return
        expand_inner_gradients(op, step_gradients(main))
        expand_for_gradients(op)
        if has_inner_gradients(op):
            return partition_step(op, main)
        ops = boundary.computation(main)
        done = any(inner.operator is autograd.call for inner in ops)
        if not done and any(has_grad(type) for inner in ops for type in inner.result_types):
            _differentiate(op, main)


def _differentiate(module: ModuleOp, main: FuncOp) -> None:
    sites, escaping = Sites(main), Escaping(main)
    outputs = _outputs(module, main)
    ops = boundary.computation(main)
    block, in_forward = copy_forward(main, ops, outputs)
    backprop = ThroughCalls(module, block, in_forward)
    nodes = backprop.run(ops, outputs, main.args, escaping.viewed_outputs(), sites.hooked)
    parts = Joint.of(module, block, [node.block for node in nodes]).partition()
    forward = functions.add_function(module, "forward", parts.forward)
    forward.arg_attrs = main.arg_attrs
    backwards = [functions.add_function(module, "backward", block) for block in parts.backwards]
    in_block, originals = (
        functions.returned(forward),
        {y: x for x, y in reversed(in_forward.items())},
    )
    residuals: dict[Node, list[SSAValue]] = {}
    # With zeros or calls, backward reads other values than the formulas of the reference do.
    if not backprop.has_zeros and not any(op.operator is calls.call for op in ops):
        for node, positions in zip(nodes, parts.saved, strict=True):
            if suffice(node, {in_block[x] for x in positions}, in_forward):
                residuals[node] = [originals[in_block[x]] for x in positions]
    reference, places = add_reference(
        module, main, ops, nodes, itertools.chain(*residuals.values())
    )
    keep_as_references(module, reference)

    with Builder(module, ops[0]):
        given = list(map(Value, main.args))
        tape = autograd.tape(reference_to(reference), given)
        call = autograd.call.emit(
            [reference_to(forward), given], forward.function_type.outputs.data
        )
        results = call.values
        data: dict[SSAValue, SSAValue] = dict(zip(outputs, call.results, strict=False))
        linked: dict[SSAValue, SSAValue] = {arg: escaping.before_writes(arg) for arg in main.args}
        attached, index = {}, 0

        def tensor_for(x: SSAValue) -> SSAValue:
            return escaping.tensor(x, backprop.seeds.get(x)) or linked[x]

        for node, backward, positions in zip(nodes, backwards, parts.saved, strict=True):
            sites.put_back(tensor_for, before=node.ops[0])
            seeds = [backprop.seeds.get(value) for value in node.outputs]
            values = [None if seed is None else Value(data[seed]) for seed in seeds]
            inputs = [Value(tensor_for(x)) for x in node.inputs]
            saved, read = [results[x] for x in positions], {in_block[x] for x in positions}
            seen = (i for i, y in enumerate(node.outputs) if seeds[i] or y in sites.hooked)
            own = [i for i in seen if in_forward[node.outputs[i]] in read]
            arguments = [reference_to(backward), values, inputs, saved, tape, index, own, None]
            arguments += [[places[x] for x in residuals[node]] if node in residuals else None, None]
            op = autograd.attach.emit(arguments, [value.type for value in node.outputs])
            linked.update(zip(node.outputs, op.results, strict=True))
            data.update((s, r) for s, r in zip(seeds, op.results, strict=True) if s is not None)
            attached[backward], index = op, index + len(node.outputs) + len(node.inputs)
        sites.put_back(tensor_for, before=None)
    for output, value in data.items():
        output.replace_all_uses_with(value)
    for op in reversed(ops):
        if not any(is_static(r.type) and r.first_use is not None for r in op.results):
            main.body.block.erase_op(op)
    mark_what_eager_saves(Partitioned(module, call, attached), main)
    inline_single_calls(module)
    erase_unused_functions(module)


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
