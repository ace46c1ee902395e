"""What `canonicalize` does with ATen's views."""

from fulgurite.dialects.prim.pointwise import own_inverse
from fulgurite.dialects.prim.views import same_type
from fulgurite.dialects.torch.aten import aten, view
from fulgurite.ir.interfaces import fold, made_by
from fulgurite.ir.op import Op
from fulgurite.ir.sizes import Shape
from fulgurite.ir.value import Value

fold(*map(aten, ("view", "alias", "detach")))(same_type)
fold(aten("t"))(own_inverse)


@fold(aten("view"))
def _view_twice(op: Op, x: Value, shape: Shape) -> Value | None:
    inner = made_by(x, aten("view"))
    return view(inner[0], op.values[0].shape) if inner else None
