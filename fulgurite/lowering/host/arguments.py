"""What @main expects of its arguments."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute

from fulgurite import torch_internals as internals
from fulgurite.dialects.torch import boundary
from fulgurite.ir import functions, sizes
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.types import SCALAR_DTYPES, ScalarType, TensorType, has_grad
from fulgurite.runtime.artifact import Convention
from fulgurite.runtime.memory import conform


def writes_of(main: FuncOp) -> dict[int, bool]:
    writes = (op for op in functions.body(main) if op.operator is boundary.write_back)
    return {main.args.index(op.operands[0]): op.argument("tracked") for op in writes}  # pyright: ignore


def convention_of(module: ModuleOp) -> Convention:
    main = functions.lookup(module, "main")
    types = (type for op in boundary.computation(main) for type in op.result_types)
    ops = functions.body(main)
    modes = [None, *(op.literals[0] for op in ops if op.operator is boundary.set_grad_enabled)]
    sources = {name: tuple(source) for name, source in functions.symbol_sources(main).items()}
    return Convention(sources, writes_of(main), any(map(has_grad, types)), modes[-1])  # pyright: ignore


def assumptions_of(module: ModuleOp) -> list[sizes.Size]:
    symbols = functions.symbol_sources(functions.lookup(module, "main"))
    at_least_two = (sizes.call("ge", sizes.symbol(s), 2) for s in symbols if s[0] == "s")
    # `torch.define` checks the others.
    stated = (x for x in ShapeEnv(module).assumptions if sizes.data_symbols_in(x) <= symbols.keys())
    return [*at_least_two, *stated]


class Signature:
    def __init__(self, module: ModuleOp) -> None:
        main = functions.lookup(module, "main")
        self._types, self._strides = main.body.block.arg_types, functions.argument_strides(main)
        self.symbols, self.assumptions = convention_of(module).symbols, assumptions_of(module)
        self._guards = ShapeEnv(module).guards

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
