"""A case is a kernel written in `prim` ops, with the operands to run it on."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import torch
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import ReturnOp
from xdsl.ir import Attribute, Block, Region, SSAValue

from fulgurite import targets
from fulgurite.dialects import fusion, prim
from fulgurite.dialects.fusion.outlining import outline_kernels
from fulgurite.ir import functions, layouts, sizes
from fulgurite.ir.builder import Builder
from fulgurite.ir.literals import LiteralAttr
from fulgurite.ir.op import Op, producer
from fulgurite.ir.types import SCALAR_DTYPES, scalar_type, tensor_type
from fulgurite.ir.value import Value
from fulgurite.runtime.functions import flatten

s0, s1 = sizes.symbol("s0"), sizes.symbol("s1")
SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 0.5, -0.5, 1.5, 2.5, -1.0, 0.1, 3.0]


@attrs.frozen
class Input:
    """A tensor operand. Without `values` it is random."""

    shape: tuple[Any, ...]
    dtype: torch.dtype = torch.float32
    strides: tuple[Any, ...] | None = None
    values: Sequence[Any] | None = None

    @property
    def layout(self) -> layouts.Strides:
        return self.strides or layouts.dense_strides(self.shape)

    def make(self, symbols: Mapping[str, int], device: str) -> torch.Tensor:
        shape, strides = sizes.evaluator((self.shape, self.layout))(symbols)
        if self.values is not None:
            wide = torch.float64 if self.dtype.is_floating_point else torch.int64
            return torch.tensor(self.values, dtype=wide).to(device, self.dtype).view(shape)
        length = 1 + sum(max(size - 1, 0) * step for size, step in zip(shape, strides, strict=True))
        storage = torch.randn(length, device=device) * 3
        storage = storage > 0 if self.dtype == torch.bool else storage.to(self.dtype)
        return storage.as_strided(shape, strides)


def vector(values: Sequence[Any], dtype: torch.dtype) -> Input:
    return Input((len(values),), dtype, values=values)


@attrs.frozen
class Case:
    """`body` takes a `Value` for each input; a number among them is a symbolic scalar."""

    body: Callable[..., Any]
    inputs: Sequence[Any]
    # It runs once with each.
    symbols: Sequence[Mapping[str, int]] = ({"s0": 5, "s1": 3}, {"s0": 2, "s1": 7})
    # The order in memory of the dimensions of each result.
    order: tuple[int, ...] | None = None

    def _types(self, device: str) -> list[Attribute]:
        return [
            tensor_type(x.shape, x.dtype, torch.device(device))
            if isinstance(x, Input)
            else scalar_type(SCALAR_DTYPES[type(x)], static=False)
            for x in self.inputs
        ]

    def _region(self, device: str) -> Op:
        """A `fusion.region`, which is all that its module's @main does."""
        module, types = ModuleOp([]), self._types(device)
        outer, inner = Block(arg_types=types), Block(arg_types=types)
        with Builder(module, inner):
            results = flatten(self.body(*map(Value, inner.args)))
            fusion.yield_(*results)
        functions.erase_dead_ops(inner)
        region = fusion.region.create([list(map(Value, outer.args))], [x.type for x in results])
        region.add_region(Region(inner))
        read = tuple(x.layout if isinstance(x, Input) else None for x in self.inputs)
        written = tuple(layouts.dense_strides(x.shape, self.order) for x in results)
        region.attributes[layouts.STRIDES] = LiteralAttr.of(read)
        region.attributes[layouts.RESULT_STRIDES] = LiteralAttr.of(written)
        outer.add_ops([region, ReturnOp(*region.results)])
        functions.add_function(module, "main", outer)
        return region

    def kernel(self, target: targets.Target, device: str = "cpu") -> fusion.Kernel:
        """After the passes of the target, in a module whose @main launches it."""
        region = self._region(device)
        region.attributes[fusion.TARGET] = StringAttr(target.name)
        module: Any = region.get_toplevel_object()
        outline_kernels(module)
        (kernel,) = fusion.kernels(module)
        return targets.run_passes(kernel, target.passes)

    def operands(self, symbols: Mapping[str, int], device: str = "cpu") -> list[Any]:
        return [x.make(symbols, device) if isinstance(x, Input) else x for x in self.inputs]

    def part_for(self, target: targets.Target, device: str = "cpu") -> "Case | str":
        """With only the results whose ops a target can fuse. Or why there are none."""
        block = self._region(device).regions[0].block
        if (refusal := targets.unsupported(target, block.ops)) is None:
            return self
        results = functions.terminator(block).operands
        kept = {at: ops_behind(y) for at, y in enumerate(results)}
        kept = {at: ops for at, ops in kept.items() if ops and not targets.unsupported(target, ops)}
        if not kept:
            return refusal
        read = {x for ops in kept.values() for op in ops for x in op.operands}
        used = [x.index for x in block.args if x in read]

        def body(*given: Value) -> list[Value]:
            unused = enumerate(map(Value, Block(arg_types=block.arg_types).args))
            made = flatten(
                self.body(*(dict(unused) | dict(zip(used, given, strict=True))).values())
            )
            return [made[at] for at in kept]

        return attrs.evolve(self, body=body, inputs=[self.inputs[at] for at in used])


def case(body: Callable[..., Any], *inputs: Any, **options: Any) -> Case:
    return Case(body, inputs, **options)


def sized(*pairs: tuple[int, int]) -> dict[str, Any]:
    """The option of a case that runs with these values of `s0` and `s1`."""
    return {"symbols": tuple({"s0": a, "s1": b} for a, b in pairs)}


def ops_behind(value: SSAValue) -> set[Op]:
    """The `prim` ops of its block that a value depends on."""
    found, waiting = set[Op](), [value]
    while waiting:
        if (op := producer(waiting.pop())) and prim.kind_of(op) and op not in found:
            found.add(op)
            waiting += op.operands
    return found
