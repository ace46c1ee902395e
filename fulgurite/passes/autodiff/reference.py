"""The function from which gradients of gradients come."""

from collections.abc import Iterable, Sequence

from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Operation, SSAValue

from fulgurite.dialects import mem
from fulgurite.dialects.torch import autograd, outlining, scalars
from fulgurite.dialects.torch.aten import aten
from fulgurite.ir import foreign, functions, sizes
from fulgurite.ir.builder import Builder
from fulgurite.ir.errors import require
from fulgurite.ir.op import Op, producer
from fulgurite.ir.types import has_grad
from fulgurite.ir.value import Value
from fulgurite.passes.autodiff.backpropagation import Node


def add_reference(
    module: ModuleOp,
    main: FuncOp,
    ops: Sequence[Op],
    nodes: Sequence[Node],
    residuals: Iterable[SSAValue],
) -> tuple[FuncOp, dict[SSAValue, int]]:
    """The computation as it is now, for gradients of gradients, and the positions of `residuals`.

    @forward would not do: decomposing keeps values, but not the derivative at a tie or a zero.
    Each node reads its inputs through aliases of its own. Differentiating by those gives the
    node's partial cotangent, even where one input was computed from another.
    """
    block = Block(arg_types=[arg.type for arg in main.args])
    mapping: dict[SSAValue, SSAValue] = dict(zip(main.args, block.args, strict=True))
    owner = {op: node for node in nodes for op in node.ops}
    aliases: dict[tuple[Node, SSAValue], SSAValue] = {}

    def read(node: Node | None, value: SSAValue) -> SSAValue:
        if node is None or value not in node.inputs:
            return mapping[value]
        if (node, value) not in aliases:
            (alias,) = aten("alias").emit([Value(mapping[value])], [value.type]).results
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
    positions: dict[SSAValue, int] = {arg: arg.index for arg in main.args}
    for value in residuals:
        if value not in positions:
            positions[value] = len(main.args) + len(returned)
            returned.append(mapping[value])
    block.add_op(ReturnOp(*returned))
    functions.erase_dead_ops(block)
    for op in functions.ops_of(block):
        _drop_running_statistics(module, op)
    return functions.add_function(module, "reference", block, reference=True), positions


def node_function(node: Op, module: ModuleOp, also: Sequence[int] = ()) -> FuncOp:
    """The part of the reference that a `torch.attach` stands for, in a module of its own.

    It takes the tape's arguments, and then for each of the node's inputs a tensor with that
    input's history. It returns the node's results, and then its inputs as it has read them.
    Last come the reference's arguments and results at the positions `also`, without `grad`.
    """
    tape = producer(node.argument("tape"))
    assert tape is not None
    func = outlining.flat_copy(autograd.callee(tape, module))
    block, start, count = func.body.block, node.argument("at"), len(node.results)
    returned = list(functions.returned(func)[start:][: count + len(node.argument("inputs"))])
    values = (*func.args, *functions.returned(func))
    with Builder(module, functions.terminator(block)):
        marks = [_mark(values[position]) for position in also]
    for index, alias in enumerate(returned[count:], count):
        history, op = Value(block.insert_arg(alias.type, len(block.args))), producer(alias)
        require(op and op.operands, "a reference reads each input through aten.alias")
        assert op is not None
        with Builder(module, op):
            if producer(data := Value(op.operands[0])):
                new = autograd.with_data(history, autograd.detach(data))
            else:
                (new,) = aten("alias").emit([history], [alias.type]).values
        alias.replace_all_uses_with(new.ssa)
        returned[index] = new.ssa
    functions.set_returned(func, [*returned, *marks])
    functions.erase_dead_ops(block)
    return func


def _mark(x: SSAValue) -> SSAValue:
    return autograd.detach(Value(x)).ssa if has_grad(x.type) else x


def node_module(node: Op, module: ModuleOp) -> ModuleOp:
    """With that part as @main, which takes no history for an input that is an argument.

    It returns the node's results, and then its residuals.
    """
    func = node_function(node, module, node.argument("residuals") or ())
    count, end = len(node.results), len(node.results) + len(node.argument("inputs"))
    tape, returned = producer(node.argument("tape")), functions.returned(func)
    assert tape is not None
    functions.set_returned(func, [*returned[:count], *returned[end:]])
    for alias, x in zip(returned[count:end], node.argument("inputs"), strict=True):
        if (position := position_on_tape(x.ssa, tape)) is not None:
            op = producer(alias)
            assert op is not None
            history = op.operands[0]
            functions.replace_op(op, [func.args[position]])
            func.body.block.erase_arg(history)  # pyright: ignore[reportArgumentType]
    func.update_function_type()
    return alone(func, module)


def position_on_tape(x: SSAValue, tape: Op) -> int | None:
    """Of a node's input, if it is an argument as that was before any write."""
    if (op := producer(x)) is not None and op.operator is autograd.history:
        x = op.operands[0]
    return next((use.index for use in x.uses if use.operation is tape), None)


def alone(func: FuncOp, module: ModuleOp) -> ModuleOp:
    """A new module with `func` as a flat @main. That takes the arguments of the module's first."""
    if func.parent is not None:
        func.detach()
    func.sym_name = StringAttr("main")
    func.attributes.pop(functions.REFERENCE, None)
    others = {x.sym_name.data: x for x in functions.all_functions(module)}
    symbols: list[Operation] = [x.clone() for x in module.ops if not isinstance(x, Op | FuncOp)]
    waiting = [func, *symbols]
    while waiting:
        named = [
            others.pop(name) for name in foreign.symbols_named(waiting.pop()) if name in others
        ]
        symbols += (x.clone() for x in named)
        waiting += named
    new = ModuleOp([func, *symbols], dict(module.attributes))
    new.attributes.pop(mem.BUFFERIZED, None)
    outlining.inline(new)
    # What is derived from it has other arguments, and gets the symbols by themselves.
    for name, source in functions.symbol_sources(functions.lookup(module, "main")).items():
        if source.read == "value":
            with Builder(new, func.body.block.first_op or func.body.block):
                func.args[source.position].replace_all_uses_with(
                    scalars.size(sizes.symbol(name)).ssa
                )
    func.arg_attrs = None
    functions.erase_dead_ops(func.body.block)
    return new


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
