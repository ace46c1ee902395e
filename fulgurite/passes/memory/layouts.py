"""Chooses the strides of the operands and results of every kernel.

The layout that a library call returns can only be predicted. The runtime checks each operand,
so a wrong prediction costs a copy and never a wrong value.
"""

from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from fulgurite import torch_internals as internals
from fulgurite.analysis.strides import natural_strides, strides_inside
from fulgurite.dialects import fusion, prim
from fulgurite.dialects.torch import autograd, boundary, saving, scalars
from fulgurite.dialects.torch.aten import Aten, map_arguments, signature_of
from fulgurite.dialects.torch.fakes import expression_of
from fulgurite.ir import functions, layouts
from fulgurite.ir.layouts import Strides
from fulgurite.ir.literals import LiteralAttr
from fulgurite.ir.op import Op, argument_for
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Value
from fulgurite.passes.fusion.fuse import merges_dimensions


def assign_layouts(module: ModuleOp) -> None:
    planner = _Planner(module)
    # @main comes first, and tells its callees what they will be given.
    for func in sorted(functions.functions(module), key=lambda f: f.sym_name.data != "main"):
        planner.plan(func)


class _Planner:
    def __init__(self, module: ModuleOp) -> None:
        self._module, self._shape_env = module, ShapeEnv(module)
        self._known: dict[SSAValue, Strides] = {}
        self._planned: set[FuncOp] = set()
        self._predictions: dict[Any, list[Strides | None]] = {}
        self._mode = internals.FakeTensorMode()

    def plan(self, func: FuncOp) -> None:
        if func in self._planned:
            return
        self._planned.add(func)
        for arg, strides in zip(func.args, functions.argument_strides(func), strict=True):
            if strides is not None:
                self._known.setdefault(arg, strides)
        wanted = self._preferences(func)
        for op in functions.body(func):
            for result, strides in zip(op.results, self._result_strides(op, wanted), strict=True):
                if isinstance(result.type, TensorType):
                    dense = layouts.dense_strides(result.type.shape)
                    self._known[result] = dense if strides is None else strides

    def _dense_like(self, value: SSAValue, strides: Strides) -> Strides:
        shape = Value(value).shape
        return layouts.dense_strides(shape, layouts.order_of(shape, strides, self._shape_env))

    def _preferences(self, func: FuncOp) -> dict[SSAValue, Strides]:
        """The layout in which the first reader of each value needs no copy."""
        wanted: dict[SSAValue, Strides] = {}
        for op in reversed(functions.body(func)):
            if op.operator is fusion.region or not op.operands:
                continue
            x, preference = op.operands[0], wanted.get(op.results[0]) if op.results else None
            if op.operator is boundary.result:
                preference = op.argument("strides")
            elif op.operator is prim.permute and preference is not None:
                preference = tuple(
                    preference[op.literals[1].index(dim)] for dim in range(len(preference))
                )
            elif op.operator is prim.reshape and preference is not None:
                preference = layouts.reshaped_strides(
                    op.values[0].shape, preference, Value(x).shape
                )
            elif merges_dimensions(op) or op.name == "torch.aten.linear.default":
                preference = layouts.dense_strides(Value(x).shape)
            elif op.operator not in (prim.slice, saving.pin):
                preference = None
            pairs = ((x, preference), *zip(op.operands, layouts.operand_strides(op), strict=True))
            wanted.update((value, strides) for value, strides in pairs if strides is not None)
        return wanted

    def _result_strides(self, op: Op, wanted: dict[SSAValue, Strides]) -> list[Strides | None]:
        known = self._known
        if op.operator is fusion.region:
            return self._plan_region(op, wanted)
        if op.operator is fusion.launch:
            return list(layouts.result_strides(op))
        if prim.kind_of(op) is not None:
            return [natural_strides(op, known, self._shape_env)]
        if isinstance(op.operator, Aten):
            return self._predict(op, op.operator)
        if op.operator is boundary.result:
            return [op.argument("strides") or known[op.operands[0]]]
        if op.operator in (saving.pin, saving.snapshot):
            return [known[op.operands[0]]]
        if op.operator is autograd.call:
            callee = self._pass_to(op, [known.get(x.ssa) for x in op.argument("arguments")])
            return [known.get(value) for value in functions.returned(callee)]
        if op.operator is autograd.attach:
            outputs = [y and self._dense_like(y.ssa, known[y.ssa]) for y in op.argument("outputs")]
            self._pass_to(op, [known.get(x.ssa) for x in op.argument("saved")] + outputs)
            return outputs
        return [None] * len(op.results)

    def _pass_to(self, op: Op, strides: list[Strides | None]) -> FuncOp:
        callee = autograd.callee(op, self._module)
        pairs = zip(callee.args, strides, strict=True)
        self._known.update((arg, given) for arg, given in pairs if given is not None)
        self.plan(callee)
        return callee

    def _plan_region(self, op: Op, wanted: dict[SSAValue, Strides]) -> list[Strides | None]:
        op.attributes[layouts.STRIDES] = LiteralAttr.of(tuple(map(self._known.get, op.operands)))
        inside = strides_inside(op.regions[0].block, layouts.operand_strides(op), self._shape_env)
        yielded = functions.terminator(op.regions[0].block).operands
        pairs = zip(op.results, yielded, strict=True)
        results = [self._dense_like(r, wanted.get(r, inside[value])) for r, value in pairs]
        op.attributes[layouts.RESULT_STRIDES] = LiteralAttr.of(tuple(results))
        return list(results)

    def _predict(self, op: Op, operator: Aten) -> list[Strides | None]:
        """Ask the op's shape function, at the example sizes."""
        stated = zip(op.operands, layouts.operand_strides(op), strict=True)
        given = {x: self._known.get(x) if needed is None else needed for x, needed in stated}
        if all(not isinstance(r.type, TensorType) or len(r.type.shape) < 2 for r in op.results):
            return [None] * len(op.results)
        key = operator, signature_of(op.arguments), tuple(given.values())
        if key not in self._predictions:
            with torch.no_grad(), internals.without_autocast(), self._mode:
                arguments = op.substitute(lambda x: self._example(x, given[x]))
                fakes = operator.run(*map_arguments(self._shape_env.hint, arguments))
            self._predictions[key] = [
                self._dense_like(r, fake.stride()) if isinstance(r.type, TensorType) else None
                for r, fake in zip(op.results, fakes, strict=True)
            ]
        return self._predictions[key]

    def _example(self, operand: SSAValue, strides: Any) -> Any:
        value = argument_for(operand)
        if isinstance(value, Value) and value.is_tensor:
            shape, steps = (
                map_arguments(self._shape_env.hint, extents) for extents in (value.shape, strides)
            )
            return torch.empty_strided(shape, steps, dtype=value.dtype, device=value.device)
        expression = expression_of(value)
        return scalars.example_of(value) if expression is None else expression
