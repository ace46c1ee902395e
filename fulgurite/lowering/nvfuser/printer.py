"""Prints an `nvfuser.definition` as the statements that build it."""

import math
from collections import Counter
from typing import Any, TypeAlias

import attrs
import torch
from xdsl.ir import SSAValue

from fulgurite.dialects import low, nvfuser
from fulgurite.dialects.low import LowOp
from fulgurite.ir import sizes
from fulgurite.ir.sizes import Size

# What the host passes: the view of an `nvfuser.define_tensor`, a scalar operand, or a size.
Input: TypeAlias = LowOp | SSAValue | Size


@attrs.frozen
class Definition:
    # The statements that build it in `fd`.
    lines: tuple[str, ...]
    inputs: tuple[Input, ...]

    def function(self, name: str) -> str:
        return "\n    ".join((f"def {name}(fd):", *self.lines)) + "\n"


def format_literal(argument: Any) -> str:
    """Source for a literal. There is none for a string, so no text of a user can become code."""
    if isinstance(argument, torch.dtype):
        return f"DataType.{nvfuser.COMPUTED_TYPES[argument]}"
    if isinstance(argument, list | tuple):
        return f"[{', '.join(map(format_literal, argument))}]"
    if isinstance(argument, float) and not math.isfinite(argument):
        return f'float("{argument}")'
    if argument is None or type(argument) in (bool, int, float):
        return repr(argument)
    raise TypeError(f"cannot write {argument!r} into a definition")


def print_definition(op: LowOp) -> Definition:
    printer = _Printer()
    for inner in low.ops_in(op.body):
        printer.print(inner)
    return Definition(tuple(printer.lines), tuple(printer.inputs))


def definitions(kernel: LowOp) -> list[LowOp]:
    """Those of an `nvfuser.kernel`, in the order in which they run."""
    return [op for op in kernel.body.ops if isinstance(op, LowOp) and op.regions]


class _Printer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.inputs: list[Input] = []
        self._names: dict[SSAValue, str] = {}
        self._counts = Counter[str]()

    def print(self, op: LowOp) -> None:
        name, arguments = op.name.removeprefix("nvfuser."), op.args
        if op.operator is nvfuser.OPS.get(name):
            given = (
                self._names[x] if isinstance(x, SSAValue) else format_literal(x) for x in arguments
            )
            self._define(op, "t", f"fd.ops.{name}({', '.join(given)})")
        elif op.operator is nvfuser.define_tensor:
            self._define_tensor(op)
        elif op.operator is nvfuser.define_scalar:
            value, dtype = arguments
            is_input = not low.NUMBER.fits(value)
            self.inputs += [value] * is_input
            number, type = map(format_literal, (None if is_input else value, dtype))
            call = f"fd.define_scalar({number}, dtype={type})"
            self._define(op, "v" if is_input else "c", call)
        elif op.operator is nvfuser.size:
            self._names[op.results[0]] = (
                f"{self._names[arguments[0]]}.size({format_literal(arguments[1])})"
            )
        elif op.operator is nvfuser.set_allocation_domain:
            x = self._names[arguments[0]]
            domain = ", ".join(f"{x}.axis({format_literal(dim)})" for dim in arguments[1])
            self.lines.append(f"{x}.set_allocation_domain([{domain}], True)")
        elif op.operator is nvfuser.add_output:
            self.lines.append(f"fd.add_output({self._names[arguments[0]]})")
        else:
            raise low.unsupported(op, "this op in a definition")

    def _define(self, op: LowOp, prefix: str, call: str) -> None:
        name = f"{prefix}{self._counts[prefix]}"
        self._counts[prefix] += 1
        self.lines.append(f"{name} = {call}")
        for result in op.results:
            self._names[result] = name if len(op.results) == 1 else f"{name}[{result.index}]"

    def _define_tensor(self, op: LowOp) -> None:
        source, shape, strides, _, order = op.args
        # In memory order, whether each dimension starts where the next ends. None for size 1.
        contiguity: list[bool | None] = []
        span: Size = 1
        for size, stride in ((shape[dim], strides[dim]) for dim in reversed(order)):
            contiguity.insert(0, None if size == 1 else stride == span)
            span = span if size == 1 else sizes.normalize(stride * size)
        arguments = {
            "shape": [-1 if sizes.is_symbolic(size) else size for size in shape],
            "dtype": source.type.dtype,
            "contiguity": contiguity,
            # For each dimension its rank in memory, where the innermost has 0.
            "stride_order": [len(order) - 1 - order.index(dim) for dim in range(len(order))],
        }
        keywords = ", ".join(f"{key}={format_literal(value)}" for key, value in arguments.items())
        self._define(op, "t", f"fd.define_tensor({keywords})")
        self.inputs.append(op)
