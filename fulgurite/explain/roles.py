"""What an op or a function is to the reader of a report."""

import enum
from typing import Literal, TypeAlias

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from fulgurite.dialects import fusion, prim
from fulgurite.dialects.torch import autograd
from fulgurite.dialects.torch.aten import Aten
from fulgurite.dialects.torch.library import is_library_call
from fulgurite.explain.locations import locations_of
from fulgurite.ir import functions
from fulgurite.ir.errors import Location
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
    if is_library_call(op):
        return Role.LIBRARY
    if isinstance(op.operator, Aten | prim.Prim):
        return Role.UNFUSED
    is_ours = op.name.startswith(("torch.", "mem."))
    makes_tensor = any(isinstance(type, TensorType) for type in op.result_types)
    return Role.UNFUSED if makes_tensor and not is_ours else Role.PLUMBING


def name_of(op: Op) -> str:
    """For a region, the name that `torch.profiler` shows after `fulgurite::`."""
    if fusion.is_fused(op):
        return fusion.label(fusion.body_of(op))
    return op.name.removeprefix("torch.")


def work_of(op: Op) -> list[Op]:
    """The ops that compute for a region, or else the op itself."""
    blocks = [fusion.own_body(op)] if fusion.is_fused(op) else [r.block for r in op.regions]
    inner = (part for block in blocks for part in functions.ops_of(block))
    return [part for part in inner if role_of(part) is Role.UNFUSED] or [op]


def lines_of(op: Op) -> tuple[Location, ...]:
    return locations_of(work_of(op))


def directions(module: ModuleOp) -> dict[FuncOp, Direction]:
    """The functions that run in a training step. Those of autograd nodes run in backward."""
    funcs, ops = functions.functions(module), functions.bodies(module)
    backwards = {autograd.callee(op, module) for op in ops if op.operator is autograd.attach}
    return {func: "backward" if func in backwards else "forward" for func in funcs}
