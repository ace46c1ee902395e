"""The gradient of a custom Function, which is a copy of its backward."""

from collections.abc import Callable, Sequence

from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from fulgurite.dialects.torch import autograd
from fulgurite.dialects.torch.aten import zeros
from fulgurite.dialects.torch.grad import requires_grad
from fulgurite.ir import calls, functions
from fulgurite.ir.builder import current_builder
from fulgurite.ir.errors import Unsupported
from fulgurite.ir.op import Op, location_of, source_line
from fulgurite.ir.types import has_grad
from fulgurite.ir.value import Value


def inline_backward(
    op: Op,
    cotangents: Sequence[Value | None],
    read: Callable[[SSAValue], SSAValue],
    *,
    create_graph: bool,
) -> list[Value]:
    """The gradient of each input of a `torch.attach`."""
    builder, saved = current_builder(), [x.ssa for x in op.argument("saved")]
    func = autograd.callee(op, builder.module)
    if create_graph:
        if (name := op.argument("vjp")) is None:
            raise Unsupported(f"{source_line(op)}: {why_only_once(func)}")
        func = functions.lookup(builder.module, name.name)
        saved += (op.results[index] for index in op.argument("own_results"))
    given = [Value(read(x)) for x in saved]
    given += (c or zeros(y.type) for c, y in zip(cotangents, op.values, strict=True))
    if any(inner.operator is autograd.attach for inner in functions.body(func)):
        # Such an op joins only tensors with grad.
        pairs = zip(func.args, given, strict=True)
        given = [requires_grad(x) if has_grad(a.type) and not x.grad else x for a, x in pairs]
    mapping: dict[SSAValue, SSAValue] = {a: x.ssa for a, x in zip(func.args, given, strict=True)}
    # The backward of a whole graph has no one line, but each of its ops has.
    keeps = location_of(op) is None
    return list(map(Value, builder.inline(func.body.block, mapping, keeps_locations=keeps)))


def why_only_once(backward: FuncOp) -> str:
    if autograd.ONCE_DIFFERENTIABLE in backward.attributes:
        return "a custom Function is once_differentiable"
    return "the backward of a custom Function could not be recorded with grad mode on"


def keep_as_references(module: ModuleOp, reference: FuncOp) -> None:
    """Only `reference` still names those backwards, and it needs them as they are now."""
    funcs = (reference, *calls.by_callee(calls.calls_in(reference.body.block)))
    blocks = (block for func in funcs for block in functions.blocks(func))
    for op in (op for block in blocks for op in functions.ops_of(block)):
        if op.operator is autograd.attach:
            for name in filter(None, (op.argument("backward"), op.argument("vjp"))):
                func = functions.lookup(module, name.name)
                if functions.REFERENCE not in func.attributes:
                    func.attributes[functions.REFERENCE] = UnitAttr()
                    keep_as_references(module, func)
