"""The arguments of @main as a pass sees them: the model's weights and its inputs."""

from typing import Literal

import attrs
import torch
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, BlockArgument, OpResult, SSAValue

from fulgurite.analysis.aliasing import in_callee
from fulgurite.dialects.torch import autograd, constants, control, flow, saving
from fulgurite.dialects.torch.aten import aten
from fulgurite.ir import calls, functions
from fulgurite.ir.binding import current_binding, depend_on_names
from fulgurite.ir.op import Op, module_of, producer, require_one_caller
from fulgurite.ir.value import Value

_KINDS: dict[str, Literal["parameter", "buffer"]] = {
    functions.PARAMETER: "parameter",
    functions.BUFFER: "buffer",
}


@attrs.frozen
class Argument:
    """An argument of @main. Its `kind` is "parameter", "buffer" or "input"."""

    kind: Literal["parameter", "buffer", "input"]
    value: Value
    position: int
    _name: str

    @property
    def name(self) -> str:
        """A weight's name in the model's `state_dict`, or an input's in the text."""
        depend_on_names()
        return self._name

    @property
    def tensor(self) -> torch.Tensor:
        """A copy of its value now. The graph is compiled again whenever that has changed."""
        return current_binding(f"read {self._name}").read(self.position)


def arguments(module: ModuleOp) -> list[Argument]:
    """The arguments of @main, in order."""
    return [_described(arg) for arg in functions.lookup(module, "main").args]


def argument_of(value: object) -> Argument | None:
    """The argument that a `Value` is, if any: also detached, in a region, or in backward."""
    ssa = value.ssa if isinstance(value, Value) else None
    if ssa is not None and isinstance(module := ssa.owner.get_toplevel_object(), ModuleOp):
        # The functions for second derivatives have none. Told None, a pass would change those less.
        functions.lookup(module, "main")
    while ssa is not None:
        func = ssa.owner.parent_op() if isinstance(ssa.owner, Block) else None
        if isinstance(func, FuncOp) and func.sym_name.data == "main":
            assert isinstance(ssa, BlockArgument)
            return _described(ssa)
        ssa = _passed_for(ssa) if isinstance(ssa, BlockArgument) else _same_as(ssa)
    return None


def _described(arg: BlockArgument) -> Argument:
    main = arg.owner.parent_op()
    assert isinstance(main, FuncOp)
    stated = {} if main.arg_attrs is None else main.arg_attrs.data[arg.index].data
    for key, kind in _KINDS.items():
        if isinstance(name := stated.get(key), StringAttr):
            return Argument(kind, Value(arg), arg.index, name.data)
    return Argument("input", Value(arg), arg.index, arg.name_hint or str(arg.index))


def _same_as(value: SSAValue) -> SSAValue | None:
    if (op := producer(value)) is None:
        return None
    assert isinstance(value, OpResult)
    if op.operator in (aten("detach"), saving.snapshot, saving.pin):
        return op.operands[0]
    return in_callee(value) if op.operator is autograd.call else None


def _passed_for(arg: BlockArgument) -> SSAValue | None:
    """The operand that a region's or a function's argument gets."""
    owner = arg.owner.parent_op()
    if flow.is_flow(owner):
        return flow.invariant_for(arg)
    if isinstance(owner, Op):
        takes_operands = owner.operator in (control.checkpoint, constants.derive)
        return owner.operands[arg.index] if takes_operands else None
    if not isinstance(owner, FuncOp):
        return None
    require_one_caller(owner)
    callers = [
        op
        for op in functions.bodies(module_of(owner))
        if op.operator in (calls.call, autograd.call, autograd.attach)
        and calls.reference_to(owner) in op.literals
    ]
    if len(callers) != 1:
        return None
    passed = callers[0].argument("saved" if callers[0].operator is autograd.attach else "arguments")
    return passed[arg.index].ssa if arg.index < len(passed) else None
