"""What part an op or a function has in a step."""

import enum
from typing import Literal, TypeAlias

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from fulgurite.dialects import fusion, prim
from fulgurite.dialects.torch import autograd, control, flow, outlining
from fulgurite.dialects.torch.aten import Aten
from fulgurite.dialects.torch.collectives import communicates
from fulgurite.dialects.torch.library import is_library_call
from fulgurite.ir import calls, foreign, functions
from fulgurite.ir.op import Op
from fulgurite.ir.types import TensorType

Direction: TypeAlias = Literal["forward", "backward"]


class Role(enum.StrEnum):
    KERNEL = enum.auto()
    LIBRARY = enum.auto()
    # Computes a tensor, and is neither of the above.
    UNFUSED = enum.auto()
    VIEW = enum.auto()
    # Scalars, calls, autograd nodes and the like.
    PLUMBING = enum.auto()
    # An argument or the return of a function.
    BOUNDARY = enum.auto()


def role_of(op: Op) -> Role:
    if fusion.is_fused(op):
        return Role.KERNEL
    if op.operator.is_view:
        return Role.VIEW
    if is_library_call(op) or communicates(op):
        return Role.LIBRARY
    if isinstance(op.operator, Aten | prim.Prim):
        return Role.UNFUSED
    is_ours = op.name.startswith(("torch.", "mem.", "func."))
    makes_tensor = any(isinstance(type, TensorType) for type in op.result_types)
    return Role.UNFUSED if makes_tensor and not is_ours else Role.PLUMBING


def flattened(module: ModuleOp) -> ModuleOp:
    """The module, or a copy that has calls and checkpoints in line, and foreign ops as `Op`s."""
    if not isinstance(module, ModuleOp):
        raise TypeError(
            f"an analysis takes a module, such as program.ir, got {type(module).__name__}"
        )
    module = foreign.wrapped(module)
    if any(op.operator in (calls.call, control.checkpoint) for op in functions.bodies(module)):
        outlining.inline(module := module.clone())
    return module


def directions(module: ModuleOp) -> dict[FuncOp, Direction]:
    """The functions that run in a training step. Those of autograd nodes run in backward."""
    funcs, ops = functions.functions(module), functions.bodies(module)
    nodes = [op for op in ops if op.operator is autograd.attach]
    backwards = {autograd.callee(op, module) for op in nodes}
    # What a custom Function runs under `create_graph=True`, and the Functions that it applies then.
    vjps = {functions.lookup(module, x.name) for op in nodes if (x := op.argument("vjp"))}
    unused = vjps | {autograd.callee(op, module) for op in nodes if op.parent_op() in vjps}
    for holders in (backwards, unused) if (bodies := flow.calls_in_regions(module)) else ():
        inside = {op for func in holders for op in calls.ops_run_by(func)}
        holders.update(func for func, own in bodies.items() if own[0] in inside)
    return {f: "backward" if f in backwards else "forward" for f in funcs if f not in unused}
