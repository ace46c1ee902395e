"""The memory and the history behind a tensor."""

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C._dynamo import guards
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.utils import _pytree

tree_leaves: Callable[[Any], list[Any]] = _pytree.tree_leaves
tree_map: Callable[[Callable[[Any], Any], Any], Any] = _pytree.tree_map
shares_storage: Callable[[torch.Tensor, torch.Tensor], bool] = torch._C._is_alias_of  # pyright: ignore
copy_each: Callable[[Any, Any], object] = torch._foreach_copy_
# `torch.empty_strided(shape, strides, dtype=dtype, device="cpu")`, in half the time.
empty_on_cpu: Callable[[Any, Any, torch.dtype], torch.Tensor] = guards._empty_strided_cpu  # pyright: ignore
# A new tensor on the storage of another, with its dtype: (other, shape, strides, further offset).
reinterpret: Callable[[torch.Tensor, Any, Any, int], torch.Tensor] = guards._reinterpret_tensor  # pyright: ignore
# One for the object in Python, and one for each tensor. It takes `handle_of(storage)`.
uses_of_storage: Callable[[int], int] = torch._C._storage_Use_Count
handle_of: Callable[[torch.UntypedStorage], int] = operator.attrgetter("_cdata")
_version = operator.attrgetter("_version")


def holders(box: Sequence[Any]) -> tuple[int, int]:
    """How many tensors use the storage `box[0]`, and how many references besides the box it has.

    It comes in a box, since the references that an argument adds depend on the interpreter.
    """
    tensors = uses_of_storage(box[0]._cdata) - 1
    # The box and `getrefcount` hold one each, and all tensors hold one together.
    return tensors, sys.getrefcount(box[0]) - 2 - bool(tensors)


def tensor_on(
    storage: torch.UntypedStorage, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    """A tensor that is no view, and whose version is 0."""
    device = storage.device
    blank = (
        empty_on_cpu((0,), (1,), dtype)
        if device.type == "cpu"
        else torch.empty(0, dtype=dtype, device=device)
    )
    return blank.set_(storage, 0, shape, strides).data


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def versions_of(tensors: Sequence[torch.Tensor]) -> list[int]:
    try:
        return list(map(_version, tensors))
    except RuntimeError:  # An inference tensor has none.
        return list(map(version_of, tensors))


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


class FreeingFunction(torch.autograd.Function):
    """Its backward gets the gradients in one list, which it can empty, if the release allows."""

    boxed_grads_call = True

    @staticmethod
    def free_saved(ctx: Any) -> None:
        """Unless the graph is retained."""
        ctx.maybe_clear_saved_tensors()


def for_compiled_autograd(function: Any) -> Any:
    """That refuses a `FreeingFunction`. So it is shown one that takes its gradients one by one."""
    twin = type(function)(function.__name__, (function,), {"boxed_grads_call": False})
    function._backward_cls._forward_cls = twin
    return function


def plain_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`apply` without the wrapper for `torch.func`, under which no compiled graph runs."""
    return super(torch.autograd.Function, function).apply  # pyright: ignore


def has_python_backward(tensor: torch.Tensor) -> bool:
    return isinstance(tensor.grad_fn, torch.autograd.function.BackwardCFunction)


def has_plain_storage(tensor: torch.Tensor) -> bool:
    """Whether the bytes at `data_ptr()` are the tensor's values."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and torch._C._has_storage(tensor)
        and not (tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor())
        and not (tensor.is_nested or tensor.is_quantized)
        and not is_functorch_wrapped_tensor(tensor)
    )


def replace_saved_tensor(node: Any, position: int, data: torch.Tensor) -> None:
    """Give other data to what a Function has saved. Only one pair of hooks can be set on that."""
    node._raw_saved_tensors[position].register_hooks(lambda _: data, lambda packed: packed)


def is_held_only_by(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether no other tensor uses the one storage of `tensors`."""
    return holders([tensors[0].untyped_storage()])[0] == len({x._cdata for x in tensors})
