"""Moves the last ops of a repeated function out of it, behind each of its calls."""

from collections.abc import Collection, Sequence

from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from fulgurite.dialects.torch.outlining import is_known_everywhere, relocator
from fulgurite.ir import calls, functions
from fulgurite.ir.op import Op, producer
from fulgurite.ir.value import Value


def sink_into_callers(func: FuncOp, own: Sequence[Op], moved: Collection[Op]) -> None:
    """`own` are all calls of `func`. Views and constants that `moved` reads are copied along."""
    wanted, waiting = set(moved), list(moved)
    while waiting:
        for x in waiting.pop().operands:
            op = producer(x)
            if op and op not in wanted and (op.operator.is_view or is_known_everywhere(x)):
                wanted.add(op)
                waiting.append(op)
    ops, old = [op for op in functions.body(func) if op in wanted], functions.returned(func)
    results = [y for y in old if y.owner not in moved]
    read = (x for op in ops for x in op.operands if producer(x) and x.owner not in wanted)
    results += dict.fromkeys(x for x in read if x not in results)

    inside = {x for op in functions.body(func) if op not in wanted for x in op.operands}
    inside.update(results)
    for op in reversed(ops):
        if not inside.isdisjoint(op.results):
            inside.update(op.operands)
    kept, relocate = [x for x in func.args if x in inside], relocator(func)
    for call in own:
        outside: dict[SSAValue, SSAValue] = dict(zip(func.args, call.operands, strict=True))
        operands = [Value(outside[x]) for x in kept]
        new = calls.call.create([call.literals[0], operands], [y.type for y in results])
        new.location, new.attributes = call.location, dict(call.attributes)
        outside.update((y, x) for y, x in zip(results, new.results, strict=True) if producer(y))
        given = dict(outside)
        relocate(copies := [op.clone(outside) for op in ops], call)
        assert call.parent is not None
        call.parent.insert_ops_before([new, *copies], call)
        functions.replace_op(call, [given.get(y) or outside[y] for y in old])

    functions.set_returned(func, results)
    functions.erase_dead_ops(block := func.body.block)
    for x in [x for x in func.args if x not in inside]:
        block.erase_arg(x)
    func.update_function_type()
