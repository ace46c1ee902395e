"""A module after `autodiff`: one forward function, and a backward function for each node."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import attrs
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, SSAValue

from fulgurite.dialects.torch import autograd, control
from fulgurite.ir import functions
from fulgurite.ir.builder import Builder
from fulgurite.ir.nodes import copy_block, replace_arguments
from fulgurite.ir.op import Op, producer
from fulgurite.ir.types import without_grad
from fulgurite.ir.value import Value
from fulgurite.passes.autodiff.joint import Joint, Parts
from fulgurite.passes.autodiff.recovery import recover
from fulgurite.passes.autodiff.slicing import values_of


@attrs.define
class Partitioned:
    """The `torch.call` and the `torch.attach` ops of @main, which run the two directions."""

    module: ModuleOp
    call: Op
    # The `torch.attach` op of each backward function.
    nodes: dict[FuncOp, Op]
    # After `join`: the value of @forward that each of the joint function is a copy of.
    _originals: dict[SSAValue, SSAValue] = attrs.field(factory=dict, init=False)

    @classmethod
    def of(cls, module: ModuleOp) -> Self | None:
        return found[0] if len(found := cls.all_in(module)) == 1 else None

    @classmethod
    def all_in(cls, module: ModuleOp) -> list[Self]:
        """A training step that runs backward several times has a forward for each."""
        mains = [func for func in functions.functions(module) if func.sym_name.data == "main"]
        found: list[Self] = []
        for op in (op for main in mains for op in functions.body(main)):
            if op.operator is autograd.call:
                found.append(cls(module, op, {}))
            elif op.operator is autograd.attach:
                if not found or any(
                    producer(x) is not found[-1].call for x in op.argument("saved")
                ):
                    return []
                found[-1].nodes[autograd.callee(op, module)] = op
        return found

    @property
    def forward(self) -> FuncOp:
        return autograd.callee(self.call, self.module)

    def positions_saved_for(self, backward: FuncOp) -> list[int]:
        """The positions among forward's results of the first arguments of a backward function."""
        return [value.ssa.index for value in self.nodes[backward].argument("saved")]

    def saved_for(self, backward: FuncOp) -> list[SSAValue]:
        returned = functions.returned(self.forward)
        return [returned[position] for position in self.positions_saved_for(backward)]

    def join(self) -> tuple[Joint, Mapping[Block, Sequence[SSAValue]]]:
        """Add a joint function of both directions. Also gives what is saved for each pullback."""
        copies: dict[SSAValue, SSAValue] = {}
        forward = copy_block(self.forward.body.block, copies)
        self._originals = {copy: x for x, copy in copies.items()}
        given: dict[Block, Sequence[SSAValue]] = {}
        for backward in self.nodes:
            block = copy_block(backward.body.block)
            given[block] = [copies[value] for value in self.saved_for(backward)]
            replace_arguments(block, dict(zip(block.args, given[block], strict=False)))
            end = functions.terminator(block)
            block.add_op(control.yield_.create([list(map(Value, end.operands))], ()))
            block.erase_op(end)
        end = functions.terminator(forward)
        end.operands = [end.operands[index] for index in self._outputs()]
        joint = Joint.of(self.module, forward, list(given))
        joint.func.arg_attrs = self.forward.arg_attrs
        return joint, given

    def _outputs(self) -> list[int]:
        """The positions of the results that @main uses for more than saving them."""
        nodes = self.nodes.values()
        shown = {y.ssa for node in nodes for y in node.argument("outputs") if y is not None}
        return [
            y.index
            for y in self.call.results
            if y in shown or any(user not in nodes for user in functions.users(y))
        ]

    def replace(self, parts: Parts) -> None:
        """Use the parts of what `join` gave, in place of the present functions."""
        results = functions.terminator(parts.forward).operands
        recoveries = [
            self._recovery(backward, [results[at] for at in saved], self._originals, backward.args)
            for backward, saved in zip(self.nodes, parts.saved, strict=True)
        ]
        functions.set_block(self.forward, parts.forward)
        for backward, block in zip(self.nodes, parts.backwards, strict=True):
            functions.set_block(backward, block)
            backward.arg_attrs = None
        self._connect(parts.saved, recoveries)

    def save(self, saved: Sequence[Sequence[SSAValue]]) -> None:
        """Let forward save these of its values for each backward, whose arguments fit them."""
        same = {x: x for x in values_of(self.forward.body.block)}
        recoveries = [self._recovery(*pair, same) for pair in zip(self.nodes, saved, strict=True)]
        returned = functions.returned(self.forward)
        results = [returned[index] for index in self._outputs()]
        shown = set(results)
        results += dict.fromkeys(x for values in saved for x in values if x not in shown)
        functions.set_returned(self.forward, results)
        positions = {value: index for index, value in enumerate(results)}
        self._connect([[positions[x] for x in values] for values in saved], recoveries)

    def _recovery(
        self,
        backward: FuncOp,
        saved: Sequence[SSAValue],
        originals: Mapping[SSAValue, SSAValue],
        readers: Sequence[SSAValue] = (),
    ) -> dict[str, Any]:
        """The arguments of a node that change if it saves these values."""
        node, old = self.nodes[backward], self.saved_for(backward)
        if node.argument("residuals") is None:
            return {}
        return recover(node, self.forward.body.block, old, saved, originals, readers)

    def _connect(
        self, positions: Sequence[Sequence[int]], changes: Sequence[Mapping[str, Any]]
    ) -> None:
        """Make the ops of @main fit the functions. Forward returns its outputs first."""
        old, outputs = self.call, self._outputs()
        with Builder(self.module, old):
            self.call = autograd.call.emit(old.arguments, self.forward.function_type.outputs.data)
        for index, result in zip(outputs, self.call.results, strict=False):
            old.results[index].replace_all_uses_with(result)
        values = self.call.values
        for (backward, node), saved, own in zip(
            self.nodes.items(), positions, changes, strict=True
        ):
            arguments = node.arguments
            for name, value in {"saved": [values[index] for index in saved], **own}.items():
                arguments[autograd.attach.positions[name]] = value
            with Builder(self.module, node):
                self.nodes[backward] = autograd.attach.emit(arguments, node.result_types)
            functions.replace_op(node, self.nodes[backward].results)
        old.detach()
        old.erase()


def copy_forward(
    main: FuncOp, ops: Sequence[Op], outputs: Sequence[SSAValue]
) -> tuple[Block, dict[SSAValue, SSAValue]]:
    """Copy `ops` of @main, without `grad`, into a new block. Also maps their values into it."""
    block = Block(arg_types=[without_grad(arg.type) for arg in main.args])
    mapping: dict[SSAValue, SSAValue] = dict(zip(main.args, block.args, strict=True))
    for old, new in mapping.items():
        new.name_hint = old.name_hint
    autograd.copy_without_gradients(ops, block, mapping)
    block.add_op(ReturnOp(*(mapping[output] for output in outputs)))
    return block, mapping
