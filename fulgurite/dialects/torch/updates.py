"""A write to a part of a tensor, as one op however many views lead to that part."""

from collections.abc import Sequence
from typing import Any

from fulgurite.dialects.torch.aten import aten
from fulgurite.ir.errors import require
from fulgurite.ir.operator import operator
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Value, is_tensor
from fulgurite.runtime import scatters

# Each view by its name in `torch.update_view`, with the op that writes it back.
VIEWS = {
    "slice": (aten("slice.Tensor"), aten("slice_scatter")),
    "select": (aten("select.int"), aten("select_scatter")),
    "diagonal": (aten("diagonal"), aten("diagonal_scatter")),
}


@operator("torch.update_view", scatters.updated_view)
def update_view(x: Value, new: Value, views: Sequence[Sequence[Any]]) -> TensorType:
    """`x`, with `new` in the part that `views` lead to, such as `[["select", 0, 3]]`.

    Each is the name of an ATen view, and then its arguments. `bufferize` may do it in place.
    """
    are_plain = all(is_tensor(y) and not y.grad for y in (x, new))
    require(are_plain and x.dtype == new.dtype, "needs two tensors of one dtype, without grad")
    are_views = isinstance(views, tuple | list) and all(map(_is_view, views))
    require(are_views, f"needs a list of views, each a {' or '.join(VIEWS)} with its arguments")
    return x.type


def _is_view(view: Any) -> bool:
    name = view[0] if isinstance(view, tuple | list) and view else None
    return isinstance(name, str) and name in VIEWS and len(view) == len(VIEWS[name][0].parameters)


def as_scatters(x: Value, new: Value, views: Sequence[Sequence[Any]]) -> Value:
    """Emit the same in ATen's ops."""
    if not views:
        return new
    (name, *place), *inner = views
    view, scatter = VIEWS[name]
    return scatter(x, as_scatters(view(x, *place), new, inner), *place)
