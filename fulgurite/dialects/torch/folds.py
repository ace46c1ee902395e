"""What `canonicalize` does with ATen's views."""

from typing import Any

from fulgurite.dialects.prim.pointwise import own_inverse
from fulgurite.dialects.prim.views import same_type
from fulgurite.dialects.torch import boundary
from fulgurite.dialects.torch.aten import aten, view
from fulgurite.ir import functions
from fulgurite.ir.interfaces import fold, made_by
from fulgurite.ir.op import Op
from fulgurite.ir.sizes import Shape
from fulgurite.ir.value import Value


def _is_shown(x: Value) -> bool:
    """Whether the caller may put a hook on it, which has to see all its uses and no others."""
    shows = (boundary.result.name, boundary.alias.name)
    return x.grad and any(user.name in shows for user in functions.users(x.ssa))


@fold(*map(aten, ("view", "alias", "detach")))
def _same_type(op: Op, x: Value, *_: Any) -> Value | None:
    return None if _is_shown(op.values[0]) else same_type(op, x)


@fold(aten("t"))
def _transpose_twice(op: Op, x: Value) -> Value | None:
    return None if _is_shown(x) or _is_shown(op.values[0]) else own_inverse(op, x)


@fold(aten("view"))
def _view_twice(op: Op, x: Value, shape: Shape) -> Value | None:
    inner = made_by(x, aten("view"))
    return view(inner[0], op.values[0].shape) if inner and not _is_shown(x) else None
