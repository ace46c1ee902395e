"""Calls an overload of `torch.ops` as a function of values, with one argument a parameter."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

from fulgurite import torch_internals as internals
from fulgurite.runtime.functions import flatten, map_arguments
from fulgurite.torch_internals import OpOverload

_ops: Any = torch.ops.aten


def _as_strided(x: torch.Tensor, size: Any, stride: Any, offset: int | None) -> torch.Tensor:
    """Strides and offset count elements of `x`, in order."""
    x = x.contiguous()
    return x.as_strided(size, stride, x.storage_offset() + (offset or 0))


def _aligned(x: torch.Tensor) -> torch.Tensor:
    return x.clone(memory_format=torch.contiguous_format)


# Views whose ATen kernels care about layout, or leave a flag that a generated kernel cannot see.
_VALUE_IMPLS: dict[OpOverload, Callable[..., Any]] = {
    _ops.view.default: torch.reshape,
    _ops._unsafe_view.default: torch.reshape,
    _ops.as_strided.default: _as_strided,
    _ops.view.dtype: lambda x, dtype: (
        x.view(dtype) if x.dtype.itemsize == dtype.itemsize else _aligned(x).view(dtype)
    ),
    _ops.view_as_complex.default: lambda x: torch.view_as_complex(_aligned(x)),
    _ops._conj.default: torch.conj_physical,
    _ops._neg_view.default: torch.neg,
}


def find_overload(name: str) -> OpOverload | None:
    """By a name such as `aten.add.Tensor`."""
    found: Any = torch.ops
    for part in name.split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, OpOverload) else None


class Overload:
    def __init__(self, overload: OpOverload) -> None:
        self.overload = overload

    @functools.cached_property
    def written(self) -> tuple[int, ...]:
        """The positions of the arguments that it writes to."""
        declared = enumerate(internals.schema(self.overload).arguments)
        return tuple(index for index, argument in declared if is_written(argument))

    @functools.cached_property
    def first_keyword(self) -> int:
        """The position of the first argument that has to be passed by name."""
        return len(internals.schema(self.overload).arguments) - len(self._keywords)

    @functools.cached_property
    def _keywords(self) -> list[str]:
        return [x.name for x in internals.schema(self.overload).arguments if x.kwarg_only]

    def dispatch(self, *arguments: Any) -> Any:
        """Call the overload as it is."""
        first = self.first_keyword
        named = zip(self._keywords, arguments[first:], strict=False)
        return self.overload(*arguments[:first], **dict(named))

    def fresh_results(self, returned: Any) -> list[Any]:
        """The tensors that a call returned, but not those it wrote to. None if undefined."""
        items = [returned] if len(self._is_fresh) == 1 else returned or ()
        return flatten(list(itertools.compress(items, self._is_fresh)))

    @functools.cached_property
    def _is_fresh(self) -> list[bool]:
        declared = internals.schema(self.overload).returns
        return ["Tensor" in str(result.type) and not is_written(result) for result in declared]

    def run(self, *arguments: Any) -> list[Any]:
        """The op's results, as a flat list."""
        if self.overload in _VALUE_IMPLS:
            return [_VALUE_IMPLS[self.overload](*arguments)]
        if not self.written:
            return self.fresh_results(self.dispatch(*arguments))
        return self.dispatch_on_copies(*arguments)

    def dispatch_on_copies(self, *arguments: Any) -> list[Any]:
        copies = list(arguments)
        for index in self.written:
            copies[index] = map_arguments(lambda x: x if x is None else x.clone(), copies[index])
        results = self.fresh_results(self.dispatch(*copies))
        written = flatten([copies[index] for index in self.written])
        return results + [tensor for tensor in written if tensor is not None]

    @functools.cached_property
    def gives_one_tensor(self) -> bool:
        return [str(d.type) for d in internals.schema(self.overload).returns] == ["Tensor"]

    @functools.cached_property
    def is_plain_call(self) -> bool:
        """Whether calling the overload directly gives the op's only result."""
        return self.gives_one_tensor and not self.written and self.overload not in _VALUE_IMPLS


def is_written(argument: Any) -> bool:
    return argument.alias_info is not None and argument.alias_info.is_write
