"""The inverse of a view: its base, after the view has been overwritten."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fulgurite.dialects.torch.aten import Aten, aten, view
from fulgurite.ir.errors import Unsupported
from fulgurite.ir.value import Value

_RESHAPES = ("view", "alias", "detach", "unsqueeze", "squeeze", "squeeze.dim", "squeeze.dims")
_SPLITS = ("split.Tensor", "split_with_sizes", "unsafe_split.Tensor", "unsafe_split_with_sizes")


def _unpermute(base: Value, new: Value, dims: Sequence[int]) -> Value:
    dims = [dim % base.ndim for dim in dims]
    return aten("permute")(new, [dims.index(dim) for dim in range(base.ndim)])


def _along(name: str) -> Callable[..., Value]:
    """PyTorch differentiates these two only for real numbers."""

    def put(base: Value, new: Value, dim: int, *place: Any) -> Value:
        if not base.dtype.is_complex:
            return aten(name)(base, new, dim, *place)
        parts = map(aten("view_as_real"), (base, new))
        return aten("view_as_complex")(aten(name)(*parts, dim % base.ndim, *place))

    return put


_slice_scatter, _select_scatter = _along("slice_scatter"), _along("select_scatter")
_INVERSES: dict[str, Callable[..., Value]] = {
    **dict.fromkeys(_RESHAPES, lambda base, new, *_: new),
    "t": lambda base, new: aten("t")(new),
    "transpose.int": lambda base, new, a, b: aten("transpose.int")(new, a, b),
    "permute": _unpermute,
    "slice.Tensor": _slice_scatter,
    "select.int": _select_scatter,
    "diagonal": aten("diagonal_scatter"),
    "view.dtype": lambda base, new, dtype: aten("view.dtype")(new, base.dtype),
    "view_as_real": lambda base, new: aten("view_as_complex")(new),
    "view_as_complex": lambda base, new: aten("view_as_real")(new),
    "_conj": lambda base, new: aten("_conj")(new),
    "_neg_view": lambda base, new: aten("_neg_view")(new),
}
# Their elements can share memory, so the order of the writes would matter.
_OVERLAPPING = ("expand", "unfold", "as_strided")


def scatter(base: Value, operator: Aten, arguments: Sequence[Any], item: int, new: Value) -> Value:
    name = operator.short_name
    if name in _INVERSES:
        return view(_INVERSES[name](base, new, *arguments), base.shape)
    if name == "unbind.int":
        return _select_scatter(base, new, arguments[0], item)
    if name in _SPLITS:
        lengths, dim = arguments
        start = sum(lengths[:item]) if isinstance(lengths, list | tuple) else lengths * item
        return _slice_scatter(base, new, dim, start, start + new.shape[dim])
    if name in _OVERLAPPING and not (name == "expand" and new.numel == base.numel):
        raise Unsupported(f"it writes to the result of {name}, whose elements may overlap")
    # Any other view tells where its elements are when it is applied to their numbers.
    numbers = aten("arange")(base.numel, dtype=torch.int64, device=base.device)
    places = operator.emit([view(numbers, base.shape), *arguments]).values[item]
    return view(aten("index_put")(view(base, [base.numel]), [places], new), base.shape)
