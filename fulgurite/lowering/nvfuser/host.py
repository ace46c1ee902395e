"""Writes the Python function that makes a region's views and executes its definitions."""

from collections.abc import Iterator, Sequence

import torch

from fulgurite.dialects.fusion import Kernel, label
from fulgurite.ir import layouts, sizes
from fulgurite.ir.sizes import Size, format_size, python_source
from fulgurite.ir.types import TensorType
from fulgurite.lowering.loops.form import Buffer, ScalarOperand
from fulgurite.lowering.nvfuser.definition import Definition, define
from fulgurite.lowering.nvfuser.fusions import fusion_for
from fulgurite.lowering.nvfuser.plan import Plan, plan
from fulgurite.lowering.nvfuser.views import View
from fulgurite.lowering.nvfuser.writer import Input
from fulgurite.targets import KernelFunction


def kernel_for(region: Kernel) -> KernelFunction:
    """Raises `KernelRefused`."""
    types = (type for op in region.body.walk() for type in (*op.operand_types, *op.result_types))
    extents = {size for type in types if isinstance(type, TensorType) for size in type.shape}
    if 0 in extents:
        return lambda *_: None
    planned, name, device = plan(region), label(region.body), region.device
    definitions = define(planned)
    scope = sizes.NAMESPACE | {"check_indices": check_indices}
    scope |= {f"fusion{at}": fusion_for(each, name, device) for at, each in enumerate(definitions)}
    doubtful = sorted((n for n in extents if not sizes.provably_le(1, n)), key=format_size)
    text = "\n    ".join(_lines(planned, definitions, doubtful))
    exec(compile(text, f"<fulgurite {name}>", "exec"), scope)
    return scope["run"]


def check_indices(indices: torch.Tensor, size: int) -> None:
    """nvFuser checks no index. ATen's gather asserts on the device, so the host need not wait."""
    anything = indices.new_empty((), dtype=torch.bool)
    anything.expand((*indices.shape[:-1], size)).gather(-1, indices)


def _lines(plan: Plan, definitions: Sequence[Definition], doubtful: list[Size]) -> Iterator[str]:
    inputs = [each for definition in definitions for each in definition.inputs]
    views = [each for each in inputs if isinstance(each, View)]
    views += [output for definition in definitions for output in definition.outputs]
    used = [
        doubtful,
        inputs,
        [(view.shape, view.strides, view.start) for view in views],
        [(view.buffer.shape, view.buffer.strides) for view in views],
        [size for _, size in plan.checks],
    ]
    yield f"def run({', '.join(('symbols', *(operand.name for operand in plan.operands)))}):"
    for name in sorted(sizes.symbols_in(used)):
        yield f"{name} = symbols[{name!r}]"
    if doubtful:
        yield f"if 0 in {python_source(doubtful)}: return None"
    for at, definition in enumerate(definitions):
        outputs = "".join(f"{view.buffer.name}, " for view in definition.outputs)
        strides = python_source(list(map(_dense, definition.outputs)))
        arguments = ", ".join(map(_argument, definition.inputs))
        yield f"{outputs}*_ = fusion{at}([{arguments}], {strides})"
        for view in definition.outputs:
            yield from _as_buffer(view)
    for buffer, size in plan.checks:
        yield f"check_indices({buffer.name}, {format_size(size)})"
    yield f"return [{', '.join(result.name for result in plan.results)}]"


def _is_whole(view: View) -> bool:
    return (view.shape, view.strides, view.start) == (view.buffer.shape, view.buffer.strides, 0)


def _layout(of: Buffer | View) -> str:
    return f"{python_source(of.shape)}, {python_source(of.strides)}"


def _argument(passed: Input) -> str:
    if isinstance(passed, ScalarOperand):
        return passed.name
    if not isinstance(passed, View):
        return format_size(passed)
    name = passed.buffer.name
    start = f", {name}.storage_offset() + {format_size(passed.start)}" if passed.start != 0 else ""
    return name if _is_whole(passed) else f"{name}.as_strided({_layout(passed)}{start})"


def _dense(view: View) -> layouts.Strides:
    return layouts.dense_strides(view.shape, view.order)


def _as_buffer(output: View) -> Iterator[str]:
    name, layout = output.buffer.name, _layout(output.buffer)
    if output.strides != _dense(output):
        yield f"dense, {name} = {name}, {name}.new_empty_strided({layout})"
        yield f"{_argument(output)}.copy_(dense)"
    elif not _is_whole(output):
        # In place, so that autograd does not take a result for a view.
        yield f"{name}.as_strided_({layout})"
