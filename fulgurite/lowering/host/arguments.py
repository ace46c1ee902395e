"""What @main expects of its arguments."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute

from fulgurite import torch_internals as internals
from fulgurite.ir import functions, sizes
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.types import SCALAR_DTYPES, ScalarType, TensorType
from fulgurite.runtime.memory import conform


class Signature:
    def __init__(self, module: ModuleOp) -> None:
        main = functions.lookup(module, "main")
        self._types, self._strides = main.body.block.arg_types, functions.argument_strides(main)
        self._sources = functions.symbol_sources(main)
        at_least_two = (sizes.call("ge", sizes.symbol(s), 2) for s in self._sources if s[0] == "s")
        self.assumptions = (*at_least_two, *ShapeEnv(module).assumptions)
        self._guards = ShapeEnv(module).guards

    def symbols(self, arguments: Sequence[Any]) -> dict[str, Any]:
        if not self._sources:
            return {}
        return {
            name: arguments[index] if read == "value" else getattr(arguments[index], read)(dim)
            for name, (index, read, dim) in self._sources.items()
        }

    def checked(self, arguments: Sequence[Any]) -> list[Any]:
        """Raise unless the arguments fit. Under `lower`, Dynamo's guards do this instead."""
        if len(arguments) != len(self._types):
            raise TypeError(f"@main takes {len(self._types)} arguments, got {len(arguments)}")
        for index, (argument, type) in enumerate(zip(arguments, self._types, strict=True)):
            if not _has_kind(argument, type):
                raise TypeError(
                    f"argument {index} of @main must be a {type}, got {_show(argument)}"
                )
        symbols = self.symbols(arguments)
        for condition in (*self.assumptions, *self._guards):
            if not sizes.evaluate(condition, symbols):
                raise ValueError(
                    f"the module assumes {sizes.format_size(condition)}, got {symbols}"
                )
        for index, (argument, type) in enumerate(zip(arguments, self._types, strict=True)):
            if isinstance(type, TensorType):
                self._check_extents(index, argument, type, symbols)
        return list(arguments)

    def _check_extents(
        self, index: int, tensor: torch.Tensor, type: TensorType, symbols: Mapping[str, Any]
    ) -> None:
        shape, strides = (
            tuple(sizes.evaluate(size, symbols) for size in extents or ())
            for extents in (type.shape, self._strides[index])
        )
        if tensor.shape != shape or (tensor.numel() and conform(tensor, strides) is not tensor):
            wanted = f"shape {list(shape)} and strides {list(strides)}"
            raise ValueError(f"argument {index} of @main must have {wanted}, got {_show(tensor)}")


def _has_kind(argument: Any, type: Attribute) -> bool:
    if isinstance(type, ScalarType):
        return SCALAR_DTYPES.get(argument.__class__) == type.dtype
    return not isinstance(type, TensorType) or (
        isinstance(argument, torch.Tensor)
        and internals.has_plain_storage(argument)
        and (argument.ndim, argument.dtype) == (len(type.shape), type.dtype)
        and argument.device == type.device
        and argument.requires_grad >= type.grad
    )


def _show(argument: Any) -> str:
    if not isinstance(argument, torch.Tensor):
        return repr(argument)
    layout = f"shape {list(argument.shape)} and strides {list(argument.stride())}"
    grad = "with" if argument.requires_grad else "without"
    return f"a tensor of {argument.dtype} on {argument.device}, {grad} grad, of {layout}"
