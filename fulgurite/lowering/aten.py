"""Runs a module as plain calls of PyTorch, which a tracer records as ATen ops."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from fulgurite import torch_internals as internals
from fulgurite.dialects import fusion, mem, prim
from fulgurite.dialects.torch import autograd, boundary, constants, saving, scalars
from fulgurite.dialects.torch.aten import Aten, map_arguments
from fulgurite.dialects.torch.custom.gradients import Tied
from fulgurite.dialects.torch.updates import update_view
from fulgurite.ir import foreign, functions, layouts, sizes
from fulgurite.ir.errors import Diagnostic
from fulgurite.ir.op import Op, location_of, producer
from fulgurite.ir.operator import Operator
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.value import Value
from fulgurite.runtime.functions import flatten


class NotExportable(Diagnostic):
    """A program has something that a graph of ATen ops cannot express."""


def _write_back(target: Tensor, new: Tensor, tracked: bool, hidden: bool) -> Tensor:
    (target.detach() if target.requires_grad and not tracked else target).copy_(new)
    return target


def _with_data(old: Tensor, new: Tensor) -> Tensor:
    result = old.clone()
    result.detach().copy_(new.detach())
    return result


# Their own implementations look at addresses and strides, or use a custom `Function`.
_TRACEABLE: dict[Operator, Any] = {
    boundary.result: lambda x, *_: x,
    boundary.write_back: _write_back,
    mem.copy: lambda x, strides: x.clone(),
    mem.store: lambda targets, values: values,
    autograd.with_data: _with_data,
}
_AS_THEY_ARE = {
    *(scalars.constant, scalars.size, scalars.item, *scalars.ARITHMETIC.values()),
    *(*constants.WRITTEN_OUT, saving.pin, update_view, boundary.alias, boundary.evaluate),
}
_WITH_BLOCKS = (fusion.region, fusion.launch, constants.derive)


def require_expressible(module: ModuleOp) -> None:
    ops = functions.bodies(foreign.wrapped(module))
    derived = [op.regions[0].block for op in ops if op.operator is constants.derive]
    for op in itertools.chain(ops, *map(functions.ops_of, derived)):
        if (reason := _why_not(op)) is not None:
            raise NotExportable(f"torch.export cannot express {reason}", location_of(op))


def _why_not(op: Op) -> str | None:
    operator = op.operator
    if isinstance(operator, Tied):
        return f"the gradient rule '{op.name.split('.')[1]}' for {operator.original.name}"
    is_known = operator in _TRACEABLE or operator in _AS_THEY_ARE or operator in _WITH_BLOCKS
    if is_known or isinstance(operator, Aten | prim.Prim) or mem.is_memory_op(op):
        return None
    return f"{op.name}; rewrite it in ATen ops, or in a custom op of torch.library"


def steps_of(func: FuncOp) -> list[Op]:
    """Its ops, without those on buffers, which PyTorch manages by itself."""
    ops = functions.body(func)
    return [op for op in ops if op.operator in _TRACEABLE or not mem.is_memory_op(op)]


class Evaluator:
    """Runs the ops of a bufferized function one at a time. Sizes and tensors may be symbolic."""

    def __init__(
        self, module: ModuleOp, symbols: Mapping[str, Any], arguments: Mapping[SSAValue, Any]
    ) -> None:
        self._module, self._symbols, self.known = module, symbols, dict(arguments)

    def run(self, op: Op) -> None:
        operator = op.operator
        if operator in _WITH_BLOCKS:
            results = self._run_block(op)
        else:
            operands = map(self._in_layout, op.operands, layouts.operand_strides(op))
            arguments = map_arguments(self._size, op.substitute(lambda _: next(operands)))
            function = _TRACEABLE.get(operator, operator.impl)
            results = flatten(function(*(arguments[0] if operator.variadic else arguments)))
        self.known.update(zip(op.results, results, strict=True))
        if operator is boundary.result:
            self.known[op.results[0]] = self._in_layout(op.results[0], op.argument("strides"))

    def _run_block(self, op: Op) -> list[Any]:
        block = fusion.body_of(op) if fusion.is_fused(op) else op.regions[0].block
        given = map(self.known.__getitem__, fusion.inputs_of(op))
        inner = Evaluator(self._module, self._symbols, dict(zip(block.args, given, strict=True)))
        for part in functions.ops_of(block):
            inner.run(part)
        # These ops promise memory of their own, where their blocks may end in a view.
        ends = functions.terminator(block).operands
        is_own = (producer(y) and functions.storage_root(y) is y and y.has_one_use() for y in ends)
        return [
            inner.known[y] if own else inner.known[y].clone()
            for y, own in zip(ends, is_own, strict=True)
        ]

    def _size(self, argument: Any) -> Any:
        return sizes.evaluate(argument, self._symbols)

    def _in_layout(self, value: SSAValue, strides: layouts.Strides | None) -> Any:
        """Only the order of the strides is kept, since that holds at all sizes."""
        x, shape_env = self.known[value], ShapeEnv(self._module)
        if not strides:
            return x
        shape, wanted = Value(value).shape, tuple(map(shape_env.hint, strides))
        if layouts.same_layout(shape, tuple(map(_hint, x.stride())), wanted):
            return x
        order = layouts.order_of(shape, strides, shape_env)
        if order == tuple(range(x.ndim)):
            return x.contiguous()
        return x.permute(order).contiguous().permute([order.index(dim) for dim in range(x.ndim)])


def _hint(size: Any) -> int:
    return internals.hint_of(size) if isinstance(size, torch.SymInt) else size
