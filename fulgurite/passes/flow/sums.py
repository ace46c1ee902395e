"""Takes a running sum of matmuls, such as a weight's gradient, out of a scan.

Each trip would read and write the whole sum for a product of a few rows. Instead the factors are
stacked, and one matmul follows the loop.
"""

from collections.abc import Sequence
from typing import Any

from xdsl.ir import BlockArgument, SSAValue

from fulgurite.dialects.torch import flow
from fulgurite.dialects.torch.aten import aten, view
from fulgurite.ir import functions, sizes
from fulgurite.ir.builder import Builder, current_builder, shape_env
from fulgurite.ir.interfaces import made_by
from fulgurite.ir.nodes import copy_block
from fulgurite.ir.op import Op
from fulgurite.ir.types import has_grad
from fulgurite.ir.value import Value, is_tensor


def sum_after_the_loop(op: Op, carries: Sequence[Value], *rest: Any) -> list[Value] | None:
    """A pattern for `torch.scan`, which takes out one sum at a time."""
    if flow.trip_count(op) is None or any(map(has_grad, op.operand_types)):
        return None
    old = op.regions[0].block
    if (total := next((x for x in old.args[: len(carries)] if _factors(x)), None)) is None:
        return None
    block, at = copy_block(old), total.index
    end = functions.terminator(block)
    with Builder(current_builder().module, end):
        factors = [aten("t")(x) if turns else x for x, turns in _factors(block.args[at]) or ()]
    flow.end_block(block, [*end.operands[:at], *end.operands[at + 1 :], *(x.ssa for x in factors)])
    functions.erase_dead_ops(block)
    block.erase_arg(block.args[at])
    others = [*carries[:at], *carries[at + 1 :]]
    *results, left, right = flow.emit(flow.scan, [others, *rest], [block]).values
    summed = aten("add.Tensor")(carries[at], aten("mm")(aten("t")(_flat(left)), _flat(right)))
    return [*results[:at], summed, *results[at:]]


def _factors(total: BlockArgument) -> list[tuple[Value, bool]] | None:
    """If each trip only adds `left.T @ right` to it: the two, and whether to transpose each."""
    new = functions.terminator(total.block).operands[total.index]
    if (added := made_by(new, aten("add.Tensor"))) is None:
        return None
    old, term, alpha = added
    if old != Value(total) or alpha != 1 or not (total.has_one_use() and new.has_one_use()):
        return None
    if not is_tensor(term) or term.type.data[:3] != old.type.data[:3]:
        return None
    product, is_transposed = _untransposed(term)
    if not (factors := made_by(product, aten("mm"))) or not _is_only_read_by(product.ssa, new):
        return None
    (rows, columns), depth = product.shape, factors[0].shape[1]
    if shape_env().hint(sizes.normalize(rows * columns - depth * (rows + columns))) < 0:
        return None
    (a, a_turned), (b, b_turned) = map(_untransposed, factors)
    found = [(a, not a_turned), (b, b_turned)]
    return found[::-1] if is_transposed else found


def _untransposed(x: Value) -> tuple[Value, bool]:
    if (source := made_by(x, aten("t"))) is None:
        return x, False
    x, is_transposed = _untransposed(source[0])
    return x, not is_transposed


def _is_only_read_by(x: SSAValue, last: SSAValue) -> bool:
    user = x.get_user_of_unique_use()
    return x is last or (user is not None and _is_only_read_by(user.results[0], last))


def _flat(stack: Value) -> Value:
    return view(stack, (stack.shape[0] * stack.shape[1], stack.shape[2]))
