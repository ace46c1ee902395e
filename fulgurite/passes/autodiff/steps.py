"""A whole training step: a `torch.grad` by arguments of @main, after which nothing has `grad`.

It is partitioned as if the caller were to run backward, so that the passes which work on both
directions need no case for it. Once those are done, the functions go back into @main.
"""

from collections.abc import Iterator, Sequence

from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, BlockArgument, SSAValue

from fulgurite.analysis.failures import checks_indices, has_checked_backward
from fulgurite.dialects.torch import autograd, boundary, outlining, saving, scalars
from fulgurite.dialects.torch.aten import aten, zeros
from fulgurite.dialects.torch.grad import grad, requires_grad
from fulgurite.dialects.torch.library import is_costly
from fulgurite.ir import calls, functions
from fulgurite.ir.builder import CHECKPOINT, Builder, Provenance
from fulgurite.ir.interfaces import CHECKED, made_by
from fulgurite.ir.op import Op, producer
from fulgurite.ir.types import TensorType, has_grad, without_grad
from fulgurite.ir.value import Value
from fulgurite.passes.autodiff.inner import ops_between
from fulgurite.passes.autodiff.joint import Joint
from fulgurite.passes.autodiff.partition import Partitioned
from fulgurite.passes.autodiff.saved_by_eager import mark_shared
from fulgurite.passes.autodiff.through_calls import ThroughCalls, inline_single_calls


def step_gradients(main: FuncOp) -> list[Op]:
    """The `torch.grad` ops to partition at. Each differentiates only ops behind the one before."""
    ops = boundary.computation(main)
    if not (found := [op for op in ops if op.operator is grad]) or _gives_grad(main, ops):
        return []
    places, chosen, earliest = {op: at for at, op in enumerate(ops)}, list[Op](), len(ops)
    for op in reversed(found):
        outputs, inputs, _, create_graph = op.arguments
        path = ops_between(inputs, outputs, op)
        by_arguments = all(isinstance(_unmarked(x).ssa, BlockArgument) for x in inputs)
        # Pointwise ops and their gradients are better off in one kernel.
        is_large = any(map(_has_much_to_save, path))
        if not create_graph and by_arguments and is_large and places[op] < earliest:
            chosen.append(op)
        own = (places[x] for x in path if x.operator is not requires_grad)
        earliest = min([earliest, *own])
    return chosen[::-1]


def _gives_grad(main: FuncOp, computation: Sequence[Op]) -> bool:
    computed = set(computation)
    shown = (x for op in main.body.block.ops if op not in computed for x in op.operands)
    return any(has_grad(x.type) and x.owner in computed for x in shown)


def _has_much_to_save(op: Op) -> bool:
    return is_costly(op.operator) or op.operator is calls.call or CHECKPOINT in op.attributes


def _unmarked(x: Value) -> Value:
    marked = made_by(x, requires_grad)
    return _unmarked(marked[0]) if marked and marked[0].grad else x


def partition_step(module: ModuleOp, main: FuncOp) -> None:
    """Every `torch.grad` that is left has to be one of `step_gradients`."""
    last = [op for op in functions.body(main) if op.operator is grad][-1]
    if after := set(calls.calls_in(main.body.block)).difference(_up_to(last)):
        outlining.inline(module, keep=lambda call: call not in after)
    block = Block(arg_types=main.body.block.arg_types)
    arguments: dict[SSAValue, SSAValue] = dict(zip(main.args, block.args, strict=True))
    for old, new in arguments.items():
        new.name_hint = old.name_hint
    with Builder(module, block):
        plain = {old: autograd.detach(Value(new)).ssa for old, new in arguments.items()}
    waiting: list[Op] = []
    for op in boundary.computation(main):
        if op.operator is grad:
            _Partition(module, main, block, plain).run(waiting, op)
            waiting = []
        elif any(map(outlining.is_known_everywhere, op.results)):
            block.add_op(op.clone(plain))
        else:
            waiting.append(op)
    autograd.copy_without_gradients(waiting, block, plain)
    shown = plain | arguments
    for op in main.body.block.ops:
        if boundary.is_epilogue(op) or op.next_op is None:
            block.add_op(op.clone(shown))
    functions.set_block(main, block)
    functions.erase_dead_ops(block)
    inline_single_calls(module)
    outlining.erase_unused_functions(module)
    for partitioned in Partitioned.all_in(module):
        mark_shared(partitioned)


def _up_to(op: Op) -> Iterator[Op]:
    while isinstance(previous := op.prev_op, Op):
        yield (op := previous)


class _Partition:
    def __init__(
        self, module: ModuleOp, main: FuncOp, block: Block, plain: dict[SSAValue, SSAValue]
    ) -> None:
        """`block` is the new @main. `plain` has its value, without `grad`, for each of the old."""
        self._module, self._main, self._block, self._plain = module, main, block, plain

    def run(self, ops: Sequence[Op], gradient: Op) -> None:
        """Append the call of a forward function of `ops`, its node, and `gradient` of that."""
        module, (outputs, inputs, cotangents, _) = self._module, gradient.arguments
        with Builder(module, gradient):
            seeds = [boundary.result(y).ssa for y in outputs]
        marks = list(filter(None, map(producer, seeds)))
        ops, path = [*ops, *marks], [*ops_between(inputs, outputs, gradient), *marks]
        own = set(ops)
        used = (y for op in ops for y in op.results if not own.issuperset(functions.users(y)))
        results = [*seeds, *used]
        forward, inside, taken = self._forward(ops, results)
        backprop = ThroughCalls(module, forward, inside)
        wanted = [x.ssa for x in inputs]
        (node,) = backprop.run(path, seeds, wanted, {}, as_one_node=True)
        parts = Joint.of(module, forward, [node.block]).partition()
        funcs = [
            functions.add_function(module, name, block)
            for name, block in (("forward", parts.forward), ("backward", parts.backwards[0]))
        ]
        self._state_arguments(funcs[0], taken)
        if all(map(has_checked_backward, node.ops)):
            funcs[1].attributes[CHECKED] = UnitAttr()

        with Builder(module, self._block) as builder:
            builder.provenance = Provenance.in_backward(gradient)
            given = [Value(self._outside(x)) for x in taken]
            types = funcs[0].function_type.outputs.data
            call = autograd.call.emit([calls.reference_to(funcs[0]), given], types)
            self._plain.update(zip(results, call.results, strict=False))
            places = [seeds.index(backprop.seeds[y]) for y in node.outputs]
            arguments = [
                calls.reference_to(funcs[1]),
                [call.values[at] for at in places],
                [Value(self._outside(x)) for x in node.inputs],
                [call.values[at] for at in parts.saved[0]],
            ]
            attach = autograd.attach.emit(
                autograd.attach.bind(arguments, {}), [y.type for y in node.outputs]
            )
            by = [Value(self._outside(x)) for x in wanted]
            given = [self._cotangent(cotangents[at]) for at in places]
            new = grad.emit([attach.values, by, given, False], gradient.result_types)
        self._plain.update(zip(gradient.results, new.results, strict=True))

    def _forward(
        self, ops: Sequence[Op], results: Sequence[SSAValue]
    ) -> tuple[Block, dict[SSAValue, SSAValue], list[SSAValue]]:
        """Its block, its value for each of the old @main, and the values that it takes."""
        own = set(ops)
        free = dict.fromkeys(x for op in ops for x in op.operands if x.owner not in own)
        known = [x for x in free if outlining.is_known_everywhere(x)]
        taken = list(dict.fromkeys((*self._main.args, *(x for x in free if x not in known))))
        block = Block(arg_types=[without_grad(x.type) for x in taken])
        inside: dict[SSAValue, SSAValue] = dict(zip(taken, block.args, strict=True))
        for old, new in inside.items():
            new.name_hint = old.name_hint
        autograd.copy_without_gradients([*filter(None, map(producer, known)), *ops], block, inside)
        block.add_op(ReturnOp(*(inside[y] for y in results)))
        return block, inside, taken

    def _cotangent(self, x: Value) -> Value:
        """That of a loss is made once, and not at each call."""
        if x.shape == () and made_by(x, aten("ones_like")):
            return scalars.literal([1.0], (), x.dtype, x.device)
        return Value(self._plain[x.ssa])

    def _outside(self, x: SSAValue) -> SSAValue:
        return self._block.args[x.index] if isinstance(x, BlockArgument) else self._plain[x]

    def _state_arguments(self, forward: FuncOp, taken: Sequence[SSAValue]) -> None:
        """No caller runs between the two directions, so backward may hold any argument."""
        stated = functions.argument_attributes(self._main)
        stated += ({} for _ in taken[len(stated) :])
        for x, attributes in zip(taken, stated, strict=True):
            if isinstance(x.type, TensorType):
                attributes[functions.SAVED] = UnitAttr()
        functions.set_argument_attributes(forward, stated)


def is_partitioned_step(main: FuncOp) -> bool:
    operators = {op.operator for op in functions.body(main)}
    return {autograd.call, grad} <= operators


def merge_step(module: ModuleOp) -> list[Op]:
    """Put the ops of each forward and backward into @main. Returns those of the last backward."""
    mains = (func for func in functions.functions(module) if func.sym_name.data == "main")
    if not (main := next(filter(is_partitioned_step, mains), None)):
        return []
    with Builder(module, functions.body(main)[0]) as builder:
        builder.provenance = Provenance()
        plain: dict[SSAValue, SSAValue] = {x: autograd.detach(Value(x)).ssa for x in main.args}
    main.attributes[autograd.MERGED] = UnitAttr()
    spliced: list[Op] = []
    for op in functions.body(main):
        if op.operator is aten("detach") and op.results[0] is not plain.get(op.operands[0]):
            functions.replace_op(op, [plain.get(op.operands[0], op.operands[0])])
        elif op.operator is autograd.call:
            op.operands = [plain.get(x, x) for x in op.operands]
            _splice(op, calls.callee(op))
        elif op.operator is grad:
            spliced = _merge_backward(module, op)
    outlining.erase_unused_functions(module)
    functions.erase_dead_ops(main.body.block)
    return spliced


def _merge_backward(module: ModuleOp, gradient: Op) -> list[Op]:
    outputs, inputs, cotangents, _ = gradient.arguments
    node = producer(outputs[0])
    assert node is not None and node.operator is autograd.attach
    backward = calls.callee(node)
    if CHECKED in backward.attributes:
        for op in filter(checks_indices, calls.ops_run_by(backward)):
            op.attributes[CHECKED] = UnitAttr()
    with Builder(module, gradient):
        # Even if only its gradient is used, forward has to check its indices.
        for y in node.argument("outputs"):
            boundary.evaluate(y)
        given = [calls.reference_to(backward), [*node.argument("saved"), *cotangents]]
        call = calls.call.emit(given, backward.function_type.outputs.data)
        found = dict(zip(node.argument("inputs"), call.values, strict=True))
        values = [
            found.get(x) or zeros(y.type) for x, y in zip(inputs, gradient.values, strict=True)
        ]
    functions.replace_op(gradient, [x.ssa for x in values])
    functions.replace_op(node, [y.ssa for y in node.argument("outputs")])
    return _splice(call, backward)


def _splice(call: Op, func: FuncOp) -> list[Op]:
    """No caller sees what passes between the functions, or can write to it."""
    ops = outlining.splice(call, func.body.block, None)
    for op in ops:
        if op.operator in (boundary.result, saving.snapshot):
            functions.replace_op(op, op.operands[:1])
    return [op for op in ops if op.parent is not None]
