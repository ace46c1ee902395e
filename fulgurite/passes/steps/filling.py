"""`out[t] = y` for every `t` is a stack. As it is captured, each step would copy all of `out`."""

from xdsl.ir import Block

from fulgurite.dialects.torch.aten import aten
from fulgurite.ir import functions
from fulgurite.ir.builder import Builder
from fulgurite.ir.interfaces import made_by
from fulgurite.ir.op import Op, producer
from fulgurite.ir.value import Value, is_tensor
from fulgurite.passes.steps.batching import MIN_STEPS, is_marked, share_a_checkpoint

_WRITE = aten("select_scatter")


def stack_filled_tensors(block: Block) -> None:
    seen, changed = set[Op](), False
    for op in reversed(functions.ops_of(block)):
        if op.operator is _WRITE and op not in seen and (parts := _parts(op, seen)):
            with Builder.before(op):
                stack = aten("stack").emit([parts, op.argument("dim")], op.result_types)
            functions.replace_op(op, stack.results)
            changed = True
    if changed:
        functions.erase_dead_ops(block)


def _parts(last: Op, seen: set[Op]) -> list[Value] | None:
    """What the writes up to this one have put at each index, if they have left none out."""
    op, x, dim, parts = last, last.values[0], last.argument("dim"), dict[int, Value]()
    size = x.shape[dim] if isinstance(dim, int) else None
    if not isinstance(size, int) or size < MIN_STEPS:
        return None
    while len(parts) < size and op and op.operator is _WRITE:
        seen.add(op)
        x, part, own, index = op.arguments
        if own != dim or not isinstance(index, int) or index % size in parts or is_marked(op):
            return None
        if not share_a_checkpoint([op, last]):
            return None
        parts[index % size], op = _written(part), producer(x)
    fits = all(part.dtype == x.dtype and part.device == x.device for part in parts.values())
    if len(parts) < size or not fits or any(y.grad for y in parts.values()) != last.values[0].grad:
        return None
    # What is overwritten would get no gradient, where eager gives it zeros.
    return None if x.grad else [parts[index] for index in range(size)]


def _written(part: Value) -> Value:
    """A copy takes nothing but its type from what it overwrites."""
    new = copied[1] if (copied := made_by(part, aten("copy_"))) else part
    return new if is_tensor(new) and new.type.replace(grad=part.grad) == part.type else part
