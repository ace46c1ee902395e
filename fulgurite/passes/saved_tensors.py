"""What forward keeps for backward, and the ways in which a pass can change that."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from fulgurite import torch_internals as internals
from fulgurite.capture.emitting import emit, trace
from fulgurite.dialects import mem
from fulgurite.dialects.torch import constants, saving
from fulgurite.dialects.torch.aten import view
from fulgurite.ir import foreign, functions
from fulgurite.ir.builder import Builder, Provenance
from fulgurite.ir.errors import Location, PassFailed
from fulgurite.ir.functions import storage_root
from fulgurite.ir.op import Effect, Op, location_of, producer
from fulgurite.ir.op_verifier import type_mismatch
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Value, is_tensor
from fulgurite.passes.autodiff import Autodiff
from fulgurite.passes.autodiff.partition import Partitioned
from fulgurite.passes.decompose import decompose_ops


def saved_tensors(module: ModuleOp) -> list["SavedTensor"]:
    """What forward keeps for backward, in the order in which it is computed. It needs `autodiff`.

    Views of one tensor count as that tensor. Left out is what takes no memory: constants, tensors
    with no dimensions, and the arguments that backward shares with the caller, such as weights.
    """
    foreign.wrap_all(module)
    if (partitioned := Partitioned.of(module)) is None:
        if op := Autodiff.establishes.counterexample(module):
            raise PassFailed("run 'autodiff' first: it decides what is saved", location_of(op))
        return []
    roots = {storage_root(x) for saved in _saved(partitioned).values() for x in saved}
    forward = partitioned.forward
    copied = filter(functions.unsaved_arguments(forward).__contains__, forward.args)
    made = (y for op in functions.body(forward) for y in op.results if not constants.is_constant(y))
    values = map(Value, filter(roots.__contains__, (*copied, *made)))
    return [SavedTensor(x, module) for x in values if x.is_tensor and x.ndim]


@attrs.frozen
class SavedTensor:
    """A tensor that backward holds. No later pass undoes what these methods do to it."""

    value: Value
    _ir: ModuleOp = attrs.field(repr=False)

    @property
    def type(self) -> TensorType:
        """Its shape, dtype and device."""
        return self.value.type

    @property
    def bytes(self) -> int:
        """At the sizes of the example."""
        return ShapeEnv(self._ir).bytes_of(self.type)

    @property
    def op(self) -> Op | None:
        """The op that computes it. None for the copy of an argument that may be overwritten."""
        return producer(self.value)

    @property
    def line(self) -> Location | None:
        """The `file` and `line` of that op in the model."""
        return self.op and location_of(self.op)

    @property
    def module(self) -> str:
        """The path of the `nn.Module` that the op came from."""
        return self.op.module if self.op else ""

    def pin(self) -> None:
        """Keep it saved as it is: `rematerialize` does not compute it again."""
        partitioned, saved = self._find()
        with self._builder(functions.terminator(partitioned.forward.body.block)):
            views = {self.value.ssa: saving.pin(self.value).ssa}
            for values in saved.values():
                values[:] = [_view_again(x, views) if self._holds(x) else x for x in values]
        partitioned.save(list(saved.values()))

    def offload(self) -> None:
        """Keep it on the CPU. Backward copies it back just before it is needed."""
        if (device := self.type.device).type == "cpu":
            return self.pin()
        self.pack(lambda x: x.cpu(), lambda x: x.to(device))

    def pack(self, pack: Callable[..., Any], unpack: Callable[..., Any]) -> list["SavedTensor"]:
        """Save `pack(x)` in its place, and let backward read `unpack(pack(x))`.

        Both are PyTorch functions, as for `torch.autograd.graph.saved_tensors_hooks`, and are
        traced as by `emit`. Forward goes on with the exact value. Returns what is saved now.
        """
        partitioned, saved = self._find()
        traced = trace(pack, [self.value], {}, self._ir)
        samples = any(op.effect is not Effect.NONE for op in functions.ops_of(traced.block))
        with self._builder(place := self._place_in(partitioned.forward, samples)):
            before = place.prev_op
            packed = traced.inline()
            parts = list(dict.fromkeys(filter(is_tensor, internals.tree_leaves(packed))))
            pins = [saving.pin(part).ssa for part in parts]
        for backward, values in saved.items():
            if any(map(self._holds, values)):
                self._unpack_in(
                    backward, values, dict(zip(parts, pins, strict=True)), packed, unpack
                )
        made = _between(before, place)
        partitioned.save(list(saved.values()))
        decompose_ops(self._ir, made, "auto")
        roots = dict.fromkeys(Value(storage_root(pin)) for pin in pins if pin.first_use)
        return [SavedTensor(root, self._ir) for root in roots if root.ndim]

    def _holds(self, value: SSAValue) -> bool:
        return storage_root(value) is self.value.ssa

    def _find(self) -> tuple[Partitioned, dict[FuncOp, list[SSAValue]]]:
        if mem.is_bufferized(self._ir):
            raise PassFailed("what is saved can be changed only inside of a pass")
        partitioned = Partitioned.of(self._ir)
        saved = _saved(partitioned) if partitioned else {}
        if not partitioned or not any(self._holds(x) for xs in saved.values() for x in xs):
            raise PassFailed(f"this {self.type} is no longer saved; list them again", self.line)
        return partitioned, saved

    def _builder(self, place: Operation) -> Builder:
        builder = Builder(self._ir, place)
        builder.provenance = Provenance.in_backward(self.op) if self.op else Provenance()
        return builder

    def _place_in(self, forward: FuncOp, samples: bool) -> Operation:
        """At once, which frees the value early. But the model has to draw its numbers first."""
        ops = list(forward.body.block.ops)
        earlier = (op for op in functions.body(forward) if samples and op.effect is not Effect.NONE)
        return ops[max((ops.index(op) + 1 for op in (self.op, *earlier) if op), default=0)]

    def _unpack_in(
        self,
        backward: FuncOp,
        saved: list[SSAValue],
        pins: Mapping[Value, SSAValue],
        packed: Any,
        unpack: Callable[..., Any],
    ) -> None:
        """Make a backward take `pins` in place of this tensor, and update its list `saved`."""
        block, stated = backward.body.block, functions.argument_attributes(backward)
        old = {arg: x for arg, x in zip(block.args, saved, strict=False) if self._holds(x)}
        given: dict[Value, Value] = {}
        # It may be saved only so that backward notices a write to it.
        readers = (op for op in block.ops if any(x in old for y in op.walk() for x in y.operands))
        if (first := next(readers, None)) is not None:
            for part, pin in pins.items():
                stated.insert(len(saved), {})
                given[part] = Value(block.insert_arg(pin.type, len(saved)))
                saved.append(pin)
            before = first.prev_op
            with self._builder(first) as builder:
                x = emit(
                    unpack, internals.tree_map(lambda y: given[y] if is_tensor(y) else y, packed)
                )
                views = {self.value.ssa: self._checked(x, builder).ssa}
                for arg, value in old.items():
                    arg.replace_all_uses_with(_view_again(value, views, only_values=True))
            decompose_ops(self._ir, _between(before, first), "auto")
        for arg in reversed(old):
            del saved[arg.index], stated[arg.index]
            block.erase_arg(arg)
        backward.update_function_type()
        functions.set_argument_attributes(backward, stated)

    def _checked(self, x: Any, builder: Builder) -> Value:
        if not is_tensor(x) or type_mismatch([x.type], [self.type], builder.facts):
            raise PassFailed(f"unpack has to return the saved {self.type}, got {x}", self.line)
        return view(x, self.type.shape)


def _saved(partitioned: Partitioned) -> dict[FuncOp, list[SSAValue]]:
    return {backward: partitioned.saved_for(backward) for backward in partitioned.nodes}


def _view_again(
    value: SSAValue, views: dict[SSAValue, SSAValue], *, only_values: bool = False
) -> SSAValue:
    """The same view of another tensor. With `only_values`, it needs no pin and no snapshot."""
    if value not in views:
        op = producer(value)
        assert op is not None
        base = _view_again(op.operands[0], views, only_values=only_values)
        if only_values and op.operator in (saving.pin, saving.snapshot):
            return base
        copy = op.operator.emit([Value(base), *op.arguments[1:]], op.result_types)
        views.update(zip(op.results, copy.results, strict=True))
    return views[value]


def _between(before: Operation | None, end: Operation) -> Sequence[Op]:
    ops, op = list[Any](), end
    while (op := op.prev_op) is not before and op is not None:
        ops.append(op)
    return ops[::-1]
