"""The table of expansions, and the ATen ops with a translation that they build on."""

from collections.abc import Callable, Sequence

from fulgurite.dialects.prim.views import broadcast_to
from fulgurite.dialects.torch.aten import aten, operators_for
from fulgurite.ir.operator import Operator, Rule
from fulgurite.ir.value import Value

EXPANSIONS: dict[str, Rule] = {}


def expansion(*operators: Operator | str) -> Callable[[Rule], Rule]:
    """Register `rule(out, *arguments)`, which is written like a decomposition."""

    def register(rule: Rule) -> Rule:
        EXPANSIONS.update((x.name, rule) for x in operators_for("expansion", operators))
        return rule

    return register


def matmul(a: Value, b: Value) -> Value:
    """Of two stacks of matrices. The dimensions before the last two are the same in both."""
    b = broadcast_to(b, (*a.shape[:-2], *b.shape[-2:]))
    return (
        aten("matmul").emit([a, b], [a.type.replace(shape=(*a.shape[:-1], b.shape[-1]))]).values[0]
    )


def take(x: Value, dim: int, index: Value) -> Value:
    """`x[..., index, ...]`, with `index` at `dim`."""
    type = x.type.replace(shape=(*x.shape[:dim], *index.shape, *x.shape[dim + 1 :]))
    return aten("index.Tensor").emit([x, [*[None] * dim, index]], [type]).values[0]


def put(x: Value, indices: Sequence[Value | None], values: Value, *, add: bool) -> Value:
    return aten("index_put").emit([x, indices, values, add], [x.type]).values[0]
