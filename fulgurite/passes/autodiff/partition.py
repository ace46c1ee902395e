"""A module after `autodiff`: one forward function, and a backward function for each node."""

from collections.abc import Mapping, Sequence
from typing import Self

import attrs
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, OpResult, SSAValue

from fulgurite.dialects.torch import autograd
from fulgurite.dialects.torch.outlining import isolate
from fulgurite.ir import functions
from fulgurite.ir.builder import Builder
from fulgurite.ir.op import Op, producer
from fulgurite.ir.types import without_grad
from fulgurite.ir.value import Value


@attrs.define
class Split:
    """While open, backward functions use forward's values directly, and nothing is saved.

    That is not valid IR, but it lets a pass treat both directions as one graph.
    """

    module: ModuleOp
    call: Op
    # The `torch.attach` op of each backward function.
    nodes: dict[FuncOp, Op]

    @classmethod
    def of(cls, module: ModuleOp) -> Self | None:
        mains = [func for func in functions.functions(module) if func.sym_name.data == "main"]
        ops = [op for main in mains for op in functions.body(main)]
        calls = [op for op in ops if op.operator is autograd.call]
        nodes = [op for op in ops if op.operator is autograd.attach]
        saved = (value for node in nodes for value in node.argument("saved"))
        if len(calls) != 1 or any(producer(value) is not calls[0] for value in saved):
            return None
        return cls(module, calls[0], {autograd.callee(node, module): node for node in nodes})

    @property
    def forward(self) -> FuncOp:
        return autograd.callee(self.call, self.module)

    def saved_for(self, backward: FuncOp) -> list[SSAValue]:
        """The values of forward that are the first arguments of a backward function."""
        returned = functions.returned(self.forward)
        return [returned[value.ssa.index] for value in self.nodes[backward].argument("saved")]

    def open(self) -> dict[FuncOp, list[SSAValue]]:
        """Returns the values of forward that each backward function was given."""
        given = {backward: self.saved_for(backward) for backward in self.nodes}
        for backward, saved in given.items():
            block = backward.body.block
            for arg, value in reversed(list(zip(block.args, saved, strict=False))):
                arg.replace_all_uses_with(value)
                block.erase_arg(arg)
            self._set_saved(backward, [])
        self._extend_forward([])
        return given

    def close(self, also: Mapping[FuncOp, Sequence[SSAValue]] | None = None) -> None:
        """Save what each backward function uses of forward, and what `also` lists for it."""
        saved: dict[FuncOp, list[SSAValue]] = {}
        for backward in self.nodes:
            functions.erase_dead_ops(backward.body.block)
            extra = (also or {}).get(backward, ())
            saved[backward] = isolate(backward.body.block, extra)
            backward.update_function_type()
        outside = self._extend_forward([value for values in saved.values() for value in values])
        for backward, values in saved.items():
            self._set_saved(backward, [Value(outside[value]) for value in values])
        functions.erase_dead_ops(self.forward.body.block)

    def _set_saved(self, backward: FuncOp, saved: Sequence[Value]) -> None:
        old = self.nodes[backward]
        arguments = old.arguments
        arguments[autograd.attach.positions["saved"]] = saved
        with Builder(self.module, old):
            self.nodes[backward] = autograd.attach.emit(arguments, old.result_types)
        functions.replace_op(old, self.nodes[backward].results)

    def _extend_forward(self, saved: Sequence[SSAValue]) -> dict[SSAValue, OpResult]:
        """Make forward return what @main uses of it, then `saved`. Maps those into @main."""
        old, forward = self.call, self.forward
        pairs = zip(old.results, functions.returned(forward), strict=True)
        used = {result: value for result, value in pairs if result.first_use is not None}
        values = list(dict.fromkeys((*used.values(), *saved)))
        functions.set_returned(forward, values)
        with Builder(self.module, old):
            self.call = autograd.call.emit(old.arguments, [value.type for value in values])
        outside = dict(zip(values, self.call.results, strict=True))
        for result, value in used.items():
            result.replace_all_uses_with(outside[value])
        old.detach()
        old.erase()
        return outside


def add_forward(
    module: ModuleOp, main: FuncOp, ops: Sequence[Op], outputs: Sequence[SSAValue]
) -> tuple[FuncOp, dict[SSAValue, SSAValue]]:
    """Copy `ops` of @main, without `grad`, into a new function. Also maps their values into it."""
    block = Block(arg_types=[without_grad(arg.type) for arg in main.args])
    mapping: dict[SSAValue, SSAValue] = dict(zip(main.args, block.args, strict=True))
    for old, new in mapping.items():
        new.name_hint = old.name_hint
    autograd.copy_without_gradients(ops, block, mapping)
    block.add_op(ReturnOp(*(mapping[output] for output in outputs)))
    forward = functions.add_function(module, "forward", block)
    forward.arg_attrs = main.arg_attrs
    return forward, mapping
