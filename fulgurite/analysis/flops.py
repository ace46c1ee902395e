"""How many floating-point operations an op takes. A multiply-add is two."""

from collections.abc import Callable, Mapping
from typing import Any

from fulgurite.dialects import prim
from fulgurite.dialects.torch.aten import Aten, as_operator
from fulgurite.dialects.torch.library import Fact, facts_of, is_costly
from fulgurite.ir import sizes
from fulgurite.ir.interfaces import Interface, cost
from fulgurite.ir.op import Op
from fulgurite.ir.operator import Operator, Rule
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.sizes import Size
from fulgurite.ir.value import Value


class _MatmulFlops(Interface[Size]):
    """The operations of the matmuls, convolutions and attention in an op."""

    def of(self, *operators: Operator | type[Operator] | str) -> Callable[[Rule], Rule]:
        """A name such as `"torch.mylib.rope.default"` stands for its operator."""
        return super().of(*(as_operator(x) if isinstance(x, str) else x for x in operators))


matmul_flops = _MatmulFlops(0)


def other_flops(op: Op, shape_env: ShapeEnv) -> Size:
    """One for each element that the op computes or reduces, however hard its function is."""
    tensors = [x for x in map(Value, (*op.operands, *op.results)) if x.is_tensor]
    if not isinstance(op.operator, Aten | prim.Prim):
        return sizes.normalize(cost(op) * next((y.numel for y in op.values if y.is_tensor), 0))
    if kind := prim.kind_of(op):
        computing = prim.Kind.POINTWISE, prim.Kind.REDUCTION, prim.Kind.SCATTER, prim.Kind.SCAN
        computes = kind in computing and cost(op) > 0
    else:
        only_moves = facts_of(op.operator) & (Fact.MOVES | Fact.ONLY_SHAPES)
        computes = len(tensors) > len(op.results) and not (only_moves or is_costly(op.operator))
    floats = [x.numel for x in tensors if x.dtype.is_floating_point or x.dtype.is_complex]
    return max(floats, key=shape_env.hint, default=0) if computes else 0


@matmul_flops.of(Aten)
def _(op: Op) -> Size:
    if not is_costly(op.operator):
        return 0
    if Fact.MATMUL in (facts := facts_of(op.operator)):
        return _matmul(op)
    named = dict(zip(op.operator.positions, op.arguments, strict=True))
    rule = _convolution if Fact.CONVOLUTION in facts else _attention
    return sizes.normalize(rule(op, named))


@matmul_flops.of("_int_mm", "_scaled_mm")
def _matmul(op: Op) -> Size:
    a, b, *_ = op.arguments[Fact.ADDS in facts_of(op.operator) :]
    columns = b.shape[0 if "weight" in op.operator.positions else -1] if b.ndim > 1 else 1
    return sizes.normalize(2 * a.numel * columns)


@matmul_flops.of(prim.dot_general)
def _(op: Op) -> Size:
    a, _, contracted, _ = op.arguments
    return sizes.product((2, op.values[0].numel, *(a.shape[dim] for dim in contracted[0])))


def _convolution(op: Op, named: Mapping[str, Any]) -> Size:
    """Each weight is used once at each position of the output, or if transposed of the input."""
    is_transposed = named.get("transposed", "_transpose" in op.name)
    x, y = named.get("input") or named["self"], named.get("grad_output") or op.values[0]
    batch, _, *positions = (x if is_transposed else y).shape
    gradients = sum(named["output_mask"][:2]) if "output_mask" in named else 1
    return 2 * gradients * sizes.product((batch, *positions)) * named["weight"].numel


def _attention(op: Op, named: Mapping[str, Any]) -> Size:
    """As if nothing were masked. Backward computes the scores again."""
    query, key, value = named["query"], named["key"], named["value"]
    if "qkv_weight" in named:
        projections = named["qkv_weight"].numel + named["proj_weight"].numel
        return 2 * sizes.product(query.shape[:-1]) * projections + 4 * query.numel * key.shape[-2]
    # These take their heads after the sequence, and all others before it.
    has_heads_last = op.name.startswith(("torch.aten._flash", "torch.aten._efficient"))
    scores = sizes.product(query.shape[:-1]) * key.shape[-3 if has_heads_last else -2]
    by_key, by_value = (3, 2) if "_backward" in op.name else (1, 1)
    return 2 * scores * (by_key * key.shape[-1] + by_value * value.shape[-1])
