"""Matmuls."""

from collections.abc import Sequence
from typing import Any

from xdsl.dialects.builtin import ArrayAttr

from fulgurite.dialects import prim
from fulgurite.dialects.prim.contraction import free_dims
from fulgurite.dialects.torch.decompositions.base import compute_dtype
from fulgurite.ir import sizes
from fulgurite.ir.op import Op
from fulgurite.ir.types import TensorType
from fulgurite.lowering.stablehlo import dialect
from fulgurite.lowering.stablehlo.emitter import Emitter, Tensor, is_static
from fulgurite.lowering.stablehlo.movement import reshape
from fulgurite.lowering.stablehlo.translations.base import translation

# By default a GPU or TPU would multiply f32 in less than that.
PRECISION = ArrayAttr([dialect.enum("precision", "HIGHEST")] * 2)


def dot(
    hlo: Emitter, a: Tensor, b: Tensor, a_dims: Sequence[int], b_dims: Sequence[int], batch: int = 0
) -> Tensor:
    """Contracts those dimensions. Half precision accumulates in f32, and is left in that."""
    a_free = [dim for dim in range(batch, a.ndim) if dim not in a_dims]
    b_free = [dim for dim in range(batch, b.ndim) if dim not in b_dims]
    rows, columns = [a.shape[dim] for dim in a_free], [b.shape[dim] for dim in b_free]
    shape = (*a.shape[:batch], *rows, *columns)
    # IREE simplifies some forms of `dot_general` by reshapes, which fail where a size is symbolic.
    if not is_static((*a.shape, *b.shape)):
        m, n, k = map(sizes.product, (rows, columns, [a.shape[dim] for dim in a_dims]))
        is_single = sizes.product(a.shape[:batch]) == 1
        if 1 in (m, n, k) or (is_single and (a.ndim, b.ndim, len(shape)) != (2, 2, 2)):
            a = hlo.transpose(a, (*range(batch), *a_free, *a_dims))
            b = hlo.transpose(b, (*range(batch), *b_free, *b_dims))
            lead = () if is_single else a.shape[:batch]
            product = _of_rows(hlo, reshape(hlo, a, (*lead, m, k)), reshape(hlo, b, (*lead, n, k)))
            return reshape(hlo, product, shape)
    numbers = dialect.dimension_numbers(
        "dot",
        lhs_batching_dimensions=range(batch),
        rhs_batching_dimensions=range(batch),
        lhs_contracting_dimensions=a_dims,
        rhs_contracting_dimensions=b_dims,
    )
    stated = {"dot_dimension_numbers": numbers, "precision_config": PRECISION}
    return hlo.op("dot_general", [a, b], shape, dtype=compute_dtype(a.dtype), **stated)


def _of_rows(hlo: Emitter, a: Tensor, b: Tensor) -> Tensor:
    """`a @ b.mT`."""
    last, shape = a.ndim - 1, (*a.shape[:-1], *b.shape[-2:])
    if 1 not in shape[-3:]:
        return dot(hlo, a, b, [last], [last], last - 1)
    factors = (
        hlo.broadcast(
            hlo.convert(x, compute_dtype(x.dtype)), shape, (*range(last - 1), row, last + 1)
        )
        for row, x in enumerate((a, b), last - 1)
    )
    return hlo.reduce("add", hlo.map("multiply", *factors), [last + 1])


def _matmul(hlo: Emitter, a: Tensor, b: Tensor) -> Tensor:
    batch = max(b.ndim - 2, 0)
    return dot(hlo, a, b, [a.ndim - 1], [batch], batch)


def plus(hlo: Emitter, x: Tensor, bias: Tensor | None, dims: Sequence[int] | None = None) -> Tensor:
    return (
        hlo.map("add", x, hlo.broadcast(hlo.convert(bias, x.dtype), x.shape, dims)) if bias else x
    )


def _needs_no_broadcast(op: Op) -> bool:
    a, b = op.arguments
    return a.ndim > 1 and a.shape[:-2] == b.shape[:-2]


@translation("mm", "bmm", "mv", "dot", "mm.dtype", "bmm.dtype")
@translation("matmul", takes=_needs_no_broadcast)
def _(hlo: Emitter, out: TensorType, a: Tensor, b: Tensor, *_: Any) -> Tensor:
    return hlo.convert(_matmul(hlo, a, b), out.dtype)


@translation(prim.dot_general)
def _(hlo: Emitter, out: TensorType, a: Tensor, b: Tensor, contracted: Any, batch: Any) -> Tensor:
    a, b = (
        hlo.transpose(x, (*batch[n], *free_dims(x.ndim, n, contracted, batch), *contracted[n]))
        for n, x in enumerate((a, b))
    )
    summed = (range(x.ndim - len(contracted[0]), x.ndim) for x in (a, b))
    return dot(hlo, a, b, next(summed), next(summed), len(batch[0]))


@translation("addmm", "baddbmm", "addmv")
def _(hlo: Emitter, out: Any, bias: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Tensor:
    def scaled(x: Tensor, factor: Any) -> Tensor:
        x = hlo.convert(x, compute_dtype(x.dtype))
        return x if factor == 1 else hlo.map("multiply", x, hlo.full(factor, x.shape, x.dtype))

    # With a beta of 0, not even a NaN of the bias reaches the result.
    added = None if beta == 0 else scaled(bias, beta)
    if added and isinstance(beta, Tensor):
        added = hlo.select(hlo.broadcast(hlo.compare("EQ", beta, 0), added.shape), 0, added)
    return hlo.convert(plus(hlo, scaled(_matmul(hlo, a, b), alpha), added), out.dtype)


@translation("linear")
def _(hlo: Emitter, out: TensorType, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = dot(hlo, x, weight, [x.ndim - 1], [weight.ndim - 1])
    return hlo.convert(plus(hlo, product, bias), out.dtype)
