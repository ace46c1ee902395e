"""Which of ATen's ops are linear, and so their own JVP. The others get PyTorch's formula."""

import functools
import re
from collections.abc import Sequence
from typing import Any

from fulgurite.dialects.torch.aten import Aten, aten, view
from fulgurite.ir.builder import shape_env
from fulgurite.ir.op import Op
from fulgurite.ir.transforms import Groups, TangentOf, linear_in, tangent
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Operand, Value

# For each list of groups, between bars, the ops that are linear in those.
_ROWS = {
    "self": """
        neg clone _to_copy sum sum.dim_IntList mean mean.dim cumsum flip roll repeat tril triu trace
        mul.Scalar div.Tensor div.Scalar index.Tensor index_select gather diag_embed
        avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d
    """,
    "weight": "embedding",
    "tensors": "cat stack",
    "self other": "add.Tensor sub.Tensor add.Scalar sub.Scalar where.self",
    "self value": "masked_fill.Scalar constant_pad_nd",
    "self src": "slice_scatter select_scatter diagonal_scatter scatter.src scatter_add",
    "self source": "index_add",
    "self values": "index_put",
    "self | other": "mul.Tensor",
    "self | mat2": "mm bmm",
    "self | vec": "mv",
    "self | tensor": "dot",
    "mat1 self | mat2 self": "addmm",
    "input bias | weight bias": "linear convolution",
}
_GROUPS = {
    name: [group.split() for group in row.split("|")]
    for row, names in _ROWS.items()
    for name in names.split()
}
_BACKWARD = re.compile(r"\w+_backward(_data)?")


@linear_in.of(Aten)
def _(op: Op) -> Groups:
    assert isinstance(op.operator, Aten)
    name, parameters = op.operator.short_name, list(op.operator.positions)
    if op.operator.overload.namespace != "aten" or name in ("detach", "view.dtype"):
        return ()
    if op.operator.is_view:
        return [parameters[:1]]
    if _BACKWARD.fullmatch(name) and parameters[0].startswith("grad"):
        return [[each for each in parameters if each.startswith("grad")]]
    return _GROUPS.get(name, ())


def total(terms: Sequence[Value | None]) -> Value | None:
    """The sum, where None stands for zero."""
    given = [term for term in terms if term is not None]
    return functools.reduce(aten("add.Tensor"), given) if given else None


def fit(tangent: Value, primal: TensorType) -> Value:
    """Broadcast and convert a tangent, as the op would have."""
    if (tangent.dtype, tangent.device) != (primal.dtype, primal.device):
        tangent = aten("_to_copy")(tangent, dtype=primal.dtype, device=primal.device)
    sizes = tangent.shape, primal.shape
    if tangent.ndim != len(primal.shape) or not all(map(shape_env().equal, *sizes)):
        type = tangent.type.replace(shape=primal.shape)
        (tangent,) = aten("expand").emit([tangent, primal.shape, False], [type]).values
    return view(tangent, primal.shape)


def _scaled(x: Value, factor: Operand, out: Value) -> Value:
    return x if factor == 1 else aten("mul.Tensor")(fit(x, out.type), factor)


@tangent(aten("add.Tensor"), aten("add.Scalar"))
def _(tangent_of: TangentOf, out: Value, a: Value, b: Operand, alpha: Operand) -> Any:
    by_a, by_b = tangent_of(a), tangent_of(b)
    return NotImplemented if by_a and by_b else by_a or (by_b and _scaled(by_b, alpha, out))


@tangent(aten("sub.Tensor"), aten("sub.Scalar"))
def _(tangent_of: TangentOf, out: Value, a: Value, b: Operand, alpha: Operand) -> Any:
    by_a, by_b = tangent_of(a), tangent_of(b)
    if by_a and by_b:
        return NotImplemented
    return by_a or (by_b and aten("neg")(_scaled(by_b, alpha, out)))


@tangent(aten("addmm"))
def _(tangent_of: TangentOf, out: Value, bias: Value, a: Value, b: Value, *factors: Any) -> Any:
    if factors != (1, 1):
        return NotImplemented
    found = tangent_of(bias)
    for left, right in ((tangent_of(a), b), (a, tangent_of(b))):
        if left and right:
            found = aten("addmm")(found, left, right) if found else aten("mm")(left, right)
    return found


@tangent(aten("linear"))
def _(tangent_of: TangentOf, out: Value, x: Value, weight: Value, bias: Value | None) -> Any:
    return NotImplemented if tangent_of(x) or tangent_of(weight) else tangent_of(bias)


@tangent(aten("zero"), aten("fill.Scalar"))
def _(tangent_of: TangentOf, out: Value, *_: Any) -> None:
    return None
