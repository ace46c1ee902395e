"""Chooses the strides of the operands and results of every kernel, and of convolutions.

The layout that a library call returns can only be predicted. The runtime checks each operand,
so a wrong prediction costs a copy and never a wrong value.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from fulgurite import torch_internals as internals
from fulgurite.analysis.lookups import is_worth_packing
from fulgurite.analysis.strides import natural_strides, strides_inside
from fulgurite.dialects import fusion, prim
from fulgurite.dialects.torch import autograd, boundary, flow, saving, scalars
from fulgurite.dialects.torch.aten import Aten, aten, map_arguments, signature_of
from fulgurite.dialects.torch.fakes import expression_of
from fulgurite.dialects.torch.updates import update_view
from fulgurite.ir import calls, functions, layouts, sizes
from fulgurite.ir.layouts import Strides
from fulgurite.ir.literals import LiteralAttr
from fulgurite.ir.op import Op, argument_for, producer
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Value
from fulgurite.passes.fusion.fuse import merges_dimensions
from fulgurite.passes.memory import channels_last

_ALWAYS_CONTIGUOUS = ("mm", "addmm", "bmm")


def assign_layouts(module: ModuleOp) -> None:
    reordered = channels_last.calls_to_reorder(module)
    if not reordered and not fusion.regions(module):
        return
    planner = _Planner(module)
    eager = planner.run({})
    if not reordered:
        return
    for op in reordered:
        channels_last.reorder(op, eager)
    visible = {x: planner.dense_like(x, eager[x]) for x in _returned(module) if x in eager}
    chosen = planner.run(visible)
    for x, strides in visible.items():
        if not layouts.same_layout(Value(x).shape, planner.dense_like(x, chosen[x]), strides):
            _return_in(x, strides)


def fix_strides(module: ModuleOp, returned: Sequence[SSAValue]) -> None:
    """State the strides that some of the functions' results have now, so that they stay."""
    if returned:
        planner = _Planner(module)
        known = planner.run({})
        for x in returned:
            _return_in(x, planner.dense_like(x, known[x]))


def _returned(module: ModuleOp) -> list[SSAValue]:
    """The results of @main, and the gradients."""
    nodes = (op for op in functions.bodies(module) if op.operator is autograd.attach)
    funcs = (functions.lookup(module, "main"), *(autograd.callee(op, module) for op in nodes))
    return [x for func in funcs for x in functions.returned(func) if producer(x)]


def _return_in(x: SSAValue, strides: Strides) -> None:
    op = producer(x)
    assert op is not None and op.parent is not None
    end = functions.terminator(op.parent)
    result = boundary.result.create([Value(x), strides, False, False], [x.type])
    result.location = op.location
    op.parent.insert_op_after(result, op)
    end.operands = [result.results[0] if y is x else y for y in end.operands]


def _renames_dtype(op: Op) -> bool:
    is_view = op.name == "torch.aten.view.dtype"
    return is_view and op.values[0].shape == op.arguments[0].shape


class _Planner:
    def __init__(self, module: ModuleOp) -> None:
        self._module, self._shape_env = module, ShapeEnv(module)
        self._predictions: dict[Any, list[Strides | None]] = {}
        self._mode = internals.FakeTensorMode()

    def run(self, returned: dict[SSAValue, Strides]) -> dict[SSAValue, Strides]:
        """The strides of every tensor. Kernels give the values in `returned` the stated ones."""
        self._returned = returned
        # For an argument of a repeated function whose calls disagree, the strides that all bring.
        self._agreed: dict[SSAValue, Strides] = {}
        while True:
            self._known: dict[SSAValue, Strides] = {}
            self._planned: set[FuncOp] = set()
            self._wanted: dict[FuncOp, dict[SSAValue, Strides]] = {}
            # @main comes first, and tells its callees what they will be given.
            funcs = functions.functions(self._module)
            for func in sorted(funcs, key=lambda f: f.sym_name.data != "main"):
                self._plan(func)
            if not (disputed := self._disputed()):
                return self._known
            self._agreed |= disputed

    def _disputed(self) -> dict[SSAValue, Strides]:
        """Only dense strides can hold any operand. A call in the middle says in which order."""
        found: dict[SSAValue, Strides] = {}
        for func, own in calls.repeated_calls(self._module).items():
            for arg in (x for x in func.args if x in self._known and x not in self._agreed):
                given = [self._known[op.operands[arg.index]] for op in own]
                dense = self.dense_like(arg, given[len(given) // 2])
                if len(set(given)) > 1 and dense != self._known[arg]:
                    found[arg] = dense
        return found

    def _plan(self, func: FuncOp) -> None:
        if func in self._planned:
            return
        self._planned.add(func)
        for arg, strides in zip(func.args, functions.argument_strides(func), strict=True):
            if strides is not None:
                self._known.setdefault(arg, strides)
        wanted = self._wanted.get(func) or self._preferences(func, self._returned)
        self._plan_ops(functions.body(func), wanted)

    def _plan_regions(self, op: Op) -> None:
        """Carries and results are contiguous. Other operands come as they are."""
        operands = flow.operands_of(op)
        for block in (region.block for region in op.regions):
            for arg, x in zip(block.args, operands.flat, strict=True):
                dense = layouts.dense_strides(Value(arg).shape)
                given = (
                    self._known[x.ssa]
                    if x.is_tensor and arg.index >= len(operands.carries)
                    else dense
                )
                self._known[arg] = given[len(given) - len(dense) :]
            for func in calls.by_callee(calls.calls_in(block)):
                dense = {y: layouts.dense_strides(Value(y).shape) for y in functions.returned(func)}
                self._wanted[func] = self._preferences(func, dense)
            self._plan_ops(functions.ops_of(block), {})

    def _plan_ops(self, ops: Sequence[Op], wanted: dict[SSAValue, Strides]) -> None:
        for op in ops:
            for result, strides in zip(op.results, self._result_strides(op, wanted), strict=True):
                if isinstance(result.type, TensorType):
                    dense = layouts.dense_strides(result.type.shape)
                    self._known[result] = dense if strides is None else strides

    def dense_like(self, value: SSAValue, strides: Strides) -> Strides:
        shape = Value(value).shape
        return layouts.dense_strides(shape, layouts.order_of(shape, strides, self._shape_env))

    def _preferences(
        self, func: FuncOp, returned: dict[SSAValue, Strides]
    ) -> dict[SSAValue, Strides]:
        """The layout in which the first reader of each value needs no copy."""
        wanted, asked = returned.copy(), Counter[FuncOp]()
        for op in reversed(functions.body(func)):
            if calls.is_repeated(op):
                asked[callee := calls.callee(op)] += 1
                if asked[callee] <= 2:  # The last call but one is like those before it.
                    ends = zip(functions.returned(callee), op.results, strict=True)
                    inside = {x: wanted[y] for x, y in ends if y in wanted}
                    self._wanted[callee] = self._preferences(callee, inside)
                inside, starts = self._wanted[callee], zip(op.operands, callee.args, strict=True)
                wanted.update((x, inside[arg]) for x, arg in starts if arg in inside)
                continue
            if op.operator is fusion.region or not op.operands:
                continue
            x, preference = op.operands[0], wanted.get(op.results[0]) if op.results else None
            if op.operator is boundary.result:
                target = boundary.destination_of(x)
                preference = op.argument("strides") or (target and self._known.get(target))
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
            elif op.operator not in (prim.slice, saving.pin) and not _renames_dtype(op):
                preference = None
            pairs = ((x, preference), *zip(op.operands, layouts.operand_strides(op), strict=True))
            wanted.update((value, strides) for value, strides in pairs if strides is not None)
        return wanted

    def _result_strides(self, op: Op, wanted: dict[SSAValue, Strides]) -> list[Strides | None]:
        known = self._known
        if op.operator is fusion.region:
            return self._plan_region(op, wanted)
        if layouts.RESULT_STRIDES in op.attributes:
            return list(layouts.result_strides(op))
        if prim.kind_of(op) is not None:
            return [natural_strides(op, known, self._shape_env)]
        if isinstance(op.operator, Aten):
            return self._predict(op, op.operator)
        if op.operator is boundary.result:
            return [op.argument("strides") or known[op.operands[0]]]
        if op.operator in (saving.pin, saving.snapshot, update_view):
            return [known[op.operands[0]]]
        if op.operator is autograd.call or calls.is_repeated(op):
            callee = self._pass_to(op, list(map(known.get, op.operands)))
            return [known.get(value) for value in functions.returned(callee)]
        if op.operator is autograd.attach:
            outputs = [y and self.dense_like(y.ssa, known[y.ssa]) for y in op.argument("outputs")]
            self._pass_to(op, [known.get(x.ssa) for x in op.argument("saved")] + outputs)
            return outputs
        if flow.is_flow(op):
            self._plan_regions(op)
        return [None] * len(op.results)

    def _pass_to(self, op: Op, strides: list[Strides | None]) -> FuncOp:
        callee = autograd.callee(op, self._module)
        if callee not in self._planned:
            pairs = zip(callee.args, strides, strict=True)
            self._known.update((x, self._agreed.get(x, s)) for x, s in pairs if s is not None)
            self._plan(callee)
        return callee

    def _operand_strides(self, x: SSAValue, inside: SSAValue) -> Strides | None:
        strides = self._known.get(x)
        is_packed = strides and is_worth_packing(inside, strides, self._shape_env)
        return self.dense_like(x, strides) if strides and is_packed else strides

    def _plan_region(self, op: Op, wanted: dict[SSAValue, Strides]) -> list[Strides | None]:
        given = tuple(map(self._operand_strides, op.operands, op.regions[0].block.args))
        op.attributes[layouts.STRIDES] = LiteralAttr.of(given)
        inside = strides_inside(op.regions[0].block, layouts.operand_strides(op), self._shape_env)
        yielded = functions.terminator(op.regions[0].block).operands
        pairs = zip(op.results, yielded, strict=True)
        results = [self.dense_like(r, wanted.get(r, inside[value])) for r, value in pairs]
        op.attributes[layouts.RESULT_STRIDES] = LiteralAttr.of(tuple(results))
        return list(results)

    def _predict(self, op: Op, operator: Aten) -> list[Strides | None]:
        """Ask the op's shape function, at the example sizes."""
        stated = zip(op.operands, layouts.operand_strides(op), strict=True)
        given = {x: self._known.get(x) if needed is None else needed for x, needed in stated}
        shapes = (r.type.shape for r in op.results if isinstance(r.type, TensorType))
        if all(len(shape) < 2 or 0 in shape for shape in shapes):
            return [None] * len(op.results)
        if operator.short_name in _ALWAYS_CONTIGUOUS:
            return [None]
        if any(sizes.depends_on_data(sizes.symbol(x)) for x in functions.symbols_of(op)):
            return list(map(self._without_example, op.results))
        key = operator, signature_of(op.arguments), tuple(given.values())
        if key not in self._predictions:
            with torch.no_grad(), internals.without_autocast(), self._mode:
                arguments = op.substitute(lambda x: self._example(x, given[x]))
                fakes = operator.run(*map_arguments(self._shape_env.hint, arguments))
            self._predictions[key] = [
                self.dense_like(r, fake.stride()) if isinstance(r.type, TensorType) else None
                for r, fake in zip(op.results, fakes, strict=True)
            ]
        return self._predictions[key]

    def _without_example(self, result: SSAValue) -> Strides | None:
        """The guesses for sizes that depend on data may not fit the op."""
        op, shape = producer(result), getattr(result.type, "shape", ())
        return (
            layouts.dense_strides(shape, (1, 0)) if op and op.operator is aten("nonzero") else None
        )

    def _example(self, operand: SSAValue, strides: Any) -> Any:
        value = argument_for(operand)
        if isinstance(value, Value) and value.is_tensor:
            shape, steps = (
                map_arguments(self._shape_env.hint, extents) for extents in (value.shape, strides)
            )
            return torch.empty_strided(shape, steps, dtype=value.dtype, device=value.device)
        expression = expression_of(value)
        return scalars.example_of(value) if expression is None else expression
