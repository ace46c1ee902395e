"""A sum of matmuls is one matmul of their operands side by side, which writes its result once."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence

from xdsl.dialects.func import FuncOp
from xdsl.ir import BlockArgument, SSAValue

from fulgurite.dialects.torch.aten import aten, view
from fulgurite.ir import functions, sizes
from fulgurite.ir.builder import Builder
from fulgurite.ir.interfaces import made_by
from fulgurite.ir.op import Op, producer
from fulgurite.ir.remarks import remark
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.value import Value
from fulgurite.passes.repeats.sinking import sink_into_callers
from fulgurite.passes.sums.terms import MIN_TERMS, is_plain, replace_terms, tree_of

# The operands wait in memory for their matmul, and one that sums over more rows is no quicker.
_MAX_DEPTH = 4096


def _shallow_matmul(term: Op | None, shape_env: ShapeEnv) -> Op | None:
    """The matmul that gives a term or its transpose, if its result is most of its traffic."""
    if term and is_plain(term, "t") and term.operands[0].has_one_use():
        term = producer(term.operands[0])
    if term is None or not is_plain(term, "mm") or not term.values[0].dtype.is_floating_point:
        return None
    if sizes.depends_on_data([x.shape for x in term.arguments]):
        return None
    a, b, out = (shape_env.hint(x.numel) for x in (*term.arguments, *term.values))
    is_deep = shape_env.hint(term.arguments[0].shape[1]) * MIN_TERMS > _MAX_DEPTH
    return term if 0 < 2 * (a + b) <= out and not is_deep else None


def join_products(terms: Sequence[Op], shape_env: ShapeEnv) -> None:
    alike: defaultdict[Hashable, dict[Op, Op]] = defaultdict(dict)
    for term in terms:
        if matmul := _shallow_matmul(term, shape_env):
            alike[term.operator, matmul.operand_types][term] = matmul
    for matmuls in (own for own in alike.values() if len(own) >= MIN_TERMS):
        ops = list(matmuls)
        depth = shape_env.hint(matmuls[ops[0]].arguments[0].shape[1])
        count = -(-len(ops) * depth // _MAX_DEPTH)
        for start, stop in itertools.pairwise(len(ops) * n // count for n in range(count + 1)):
            _join(ops[start:stop], [matmuls[term] for term in ops[start:stop]])


def _join(terms: Sequence[Op], matmuls: Sequence[Op]) -> None:
    # Backward runs from the last step to the first. In forward's order, a stack of cotangents may
    # be the one that the gradient of the steps' input needs too.
    lefts, rights = zip(*(op.arguments for op in reversed(matmuls)), strict=True)
    with Builder.before(terms[-1]):
        operands = [_transposed(_rows(list(map(_transposed, lefts)))), _rows(rights)]
        (total,) = aten("mm").emit(operands, matmuls[0].result_types).values
        total = total if terms[0] is matmuls[0] else _transposed(total)
    remark(matmuls[-1], f"{len(matmuls)} matmuls that are added up become one")
    replace_terms(terms, total.ssa)


def _transposed(x: Value) -> Value:
    if inner := made_by(x, aten("t")):
        return inner[0]
    return aten("t").emit([x], [x.type.replace(shape=x.shape[::-1])]).values[0]


def _rows(parts: Sequence[Value]) -> Value:
    """Matrices of one shape, one below the other."""
    depth, width = parts[0].shape
    type = parts[0].type.replace(shape=(len(parts), depth, width))
    (stack,) = aten("stack").emit([parts, 0], [type]).values
    return view(stack, (sizes.normalize(len(parts) * depth), width))


def move_products_out(func: FuncOp, own: Sequence[Op], shape_env: ShapeEnv) -> None:
    """Let the calls of a repeated function hand over the operands, where they handed on a sum."""
    moved: list[Op] = []
    for index, total in enumerate(functions.returned(func)):
        adds, terms = tree_of(total)
        if not adds or not all(x.has_one_use() for x in (total, *terms)):
            continue
        matmuls = {x: _shallow_matmul(producer(x), shape_env) for x in terms}
        others = [x for x in terms if matmuls[x] is None]
        if len(others) == 1 and _is_handed_on(others[0], index, own):
            moved += (*adds, *filter(None, matmuls.values()))
    if moved:
        sink_into_callers(func, own, moved)


def _is_handed_on(x: SSAValue, index: int, own: Sequence[Op]) -> bool:
    """Whether the calls take as `x` what earlier ones give as their result of that `index`."""
    if not isinstance(x, BlockArgument):
        return False
    given = {op.results[index] for op in own if op.results[index].has_one_use()}
    return sum(op.operands[x.index] in given for op in own) >= MIN_TERMS - 1
