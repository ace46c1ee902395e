from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass

from fulgurite import targets
from fulgurite.dialects import fusion, prim
from fulgurite.dialects.torch import boundary, outlining
from fulgurite.ir import functions, layouts
from fulgurite.ir.contracts import Property
from fulgurite.ir.interfaces import cost
from fulgurite.ir.op import Op, module_of, producer
from fulgurite.ir.remarks import remark
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.value import Value
from fulgurite.passes.expansion import expand_reductions, expand_scans
from fulgurite.passes.fusion.edge_sums import split_edge_sums
from fulgurite.passes.fusion.grouping import Group, Grouping, is_free, needs_a_kernel, sources
from fulgurite.passes.fusion.sparse_adds import merge_sparse_adds
from fulgurite.passes.rematerialize.crossing import inline_if_compared_across_calls
from fulgurite.passes.rematerialize.pinning import pin_compared_values


def _unfused(module: ModuleOp) -> Op | None:
    return next(filter(needs_a_kernel, functions.bodies(module)), None)


@dataclass(frozen=True)
class Fuse(ModulePass):
    """Group `prim` ops without `grad` into `fusion.region` ops.

    Views at the edge of a region stay outside, where they cost nothing. With `target` (a name, or
    `auto`), so does each op that the target cannot fuse.
    """

    name = "fuse"
    establishes = Property("every op that a kernel can compute is in a fusion.region", _unfused)

    target: str | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        outlining.inline(op, keep=lambda call: True)
        inline_if_compared_across_calls(op)
        for func in functions.functions(op):
            if any(map(prim.kind_of, func.body.block.ops)):
                functions.erase_dead_ops(func.body.block)
                merge_sparse_adds(func.body.block, ShapeEnv(op))
                split_edge_sums(func.body.block, ShapeEnv(op))
                # A kernel may evaluate an op twice, also in a pipeline without `rematerialize`.
                pin_compared_values([func.body.block])
                expand_reductions(functions.body(func))
                expand_scans(functions.body(func), self.target or "auto")
                functions.erase_dead_ops(func.body.block)
                self._mark_unsupported(func)
                _Rebuild(func, self._cost).run()
                for left in functions.body(func):
                    if prim.kind_of(left) not in (None, prim.Kind.VIEW):
                        remark(left, _why_left(left), unfused=True)

    def _target_for(self, op: Op) -> targets.Target | None:
        if self.target is None:
            return None
        target = targets.choose(self.target, op.values[0].device, ops=[op])
        return None if isinstance(target, str) else target

    def _cost(self, op: Op) -> int:
        return target.cost(op) if (target := self._target_for(op)) else cost(op)

    def _mark_unsupported(self, func: FuncOp) -> None:
        for op in filter(prim.kind_of, functions.body(func)):
            op.attributes.pop(fusion.REFUSAL, None)
            if (target := self._target_for(op)) and (why := targets.unsupported(target, [op])):
                op.attributes[fusion.REFUSAL] = StringAttr(why)


def _why_left(op: Op) -> str:
    if isinstance(refusal := op.attributes.get(fusion.REFUSAL), StringAttr):
        return refusal.data
    tensors = [x for x in map(Value, (*op.operands, *op.results)) if x.is_tensor]
    if any(x.grad for x in tensors):
        return "a kernel has no gradient: run autodiff before fuse"
    if any(0 in x.shape for x in tensors):
        return "it works on an empty tensor"
    return "it only fills a tensor that is needed in memory"


class _Rebuild:
    """Writes a function again, one group after another."""

    def __init__(self, func: FuncOp, cost: Callable[[Op], int]) -> None:
        self._func, old = func, func.body.block
        self._grouping, self._shape_env = Grouping(old, cost), ShapeEnv(module_of(func))
        self._block = Block(arg_types=old.arg_types)
        self._outside: dict[SSAValue, SSAValue] = dict(zip(old.args, self._block.args, strict=True))
        self._epilogue: Operation | None = None
        for arg, new in self._outside.items():
            new.name_hint = arg.name_hint

    def run(self) -> None:
        for group in self._grouping.in_order():
            if group.fusible:
                self._add_region(group)
            else:
                (op,) = group.ops
                for operand in op.operands:
                    self._read(operand)
                self._block.add_op(copy := op.clone(self._outside))
                if self._epilogue is None and boundary.is_epilogue(copy):
                    self._epilogue = copy
        self._func.body.erase_block(0, safe_erase=False)
        self._func.body.add_block(self._block)

    def _read(self, value: SSAValue) -> SSAValue:
        if value not in self._outside:
            op = producer(value)
            assert op is not None
            for operand in op.operands:
                self._read(operand)
            self._add(op.clone(self._outside))
        return self._outside[value]

    def _add(self, op: Op) -> None:
        if self._epilogue is None:
            self._block.add_op(op)
        else:
            self._block.insert_op_before(op, self._epilogue)

    def _add_region(self, group: Group) -> None:
        body, operands = Block(), []
        inside: dict[SSAValue, SSAValue] = {}

        def bring_in(value: SSAValue) -> None:
            if value in inside:
                return
            if (op := producer(value)) and self._belongs_inside(op, group):
                for operand in op.operands:
                    bring_in(operand)
                body.add_op(op.clone(inside))
            else:
                operands.append(Value(self._read(value)))
                inside[value] = body.insert_arg(value.type, len(body.args))

        results = [r for op in group.ops for r in op.results if r in self._grouping.escaping]
        if not results:
            return
        for op in _needed_for(results, group):
            bring_in(op.results[0])
        region = fusion.close_region(body, operands, [inside[r] for r in results], self._shape_env)
        region.location = group.ops[0].location
        self._block.add_op(region)
        self._outside.update(zip(results, region.results, strict=True))

    def _belongs_inside(self, op: Op, group: Group) -> bool:
        if not is_free(op):
            return self._grouping.group_of[op] is group or op in self._grouping.repeatable
        if not op.operator.is_view or op.operator is prim.broadcast:
            return True
        source = producer(op.operands[0])
        if source is None:
            return False
        # Outside, merging the dimensions of a rearranged tensor could take a copy.
        may_copy = source.operator in (prim.permute, prim.slice) and merges_dimensions(op)
        return may_copy or self._belongs_inside(source, group)


def _needed_for(results: Sequence[SSAValue], group: Group) -> list[Operation]:
    """Other kernels may repeat some ops of the group, and so leave them unused."""
    wanted = {result.owner for result in results}
    for op in reversed(group.ops):
        if op in wanted:
            wanted.update(source.owner for x in op.operands for source in sources(x))
    return [op for op in group.ops if op in wanted]


def merges_dimensions(op: Op) -> bool:
    """Whether an op is a reshape that is a view only of some layouts."""
    if op.operator is not prim.reshape:
        return False
    old, new = op.arguments[0].shape, op.values[0].shape
    backwards = layouts.dense_strides(old, range(len(old))[::-1])
    return layouts.reshaped_strides(old, backwards, new) is None
