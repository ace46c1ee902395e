"""What both transforms do before and after they rewrite the ops of a function."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from xdsl.dialects.builtin import IntegerAttr, ModuleOp, i64
from xdsl.dialects.func import FuncOp

from fulgurite.dialects import prim
from fulgurite.dialects.torch import autograd, boundary, control, flow, outlining
from fulgurite.dialects.torch.aten import Aten
from fulgurite.dialects.torch.custom import gradients
from fulgurite.dialects.torch.custom.kernels import Emittable
from fulgurite.dialects.torch.grad import grad
from fulgurite.ir import calls, functions
from fulgurite.ir.builder import CHECKPOINT, Builder
from fulgurite.ir.errors import InvalidIR, PassFailed, Unsupported
from fulgurite.ir.nodes import copy_block
from fulgurite.ir.op import Op, location_of
from fulgurite.ir.operator import Operator, Rule
from fulgurite.ir.rules import call_rule
from fulgurite.passes.autodiff.inner import expand_inner_gradients
from fulgurite.passes.expansion import associative_scan_of
from fulgurite.runtime.functions import flatten


@contextmanager
def copy_of(module: ModuleOp, func: FuncOp, transform: str) -> Iterator[FuncOp]:
    """A new function to rewrite in place. It leaves the module again if that fails."""
    # Not for a region's function, which may itself be transformed as a part of that expansion.
    if any(op.operator is grad for op in calls.ops_run_by(func)):
        expand_inner_gradients(module)
    block = copy_block(func.body.block)
    copy = functions.add_function(module, f"{func.sym_name.data}_{transform}", block)
    copy.arg_attrs = func.arg_attrs
    try:
        yield copy
    except BaseException:
        module.body.block.erase_op(copy)
        raise
    functions.erase_dead_ops(block)
    copy.update_function_type()


def flatten_ops(
    module: ModuleOp, func: FuncOp, transform: str, expansion_of: Callable[[Op], Rule | None]
) -> None:
    """Replace calls and checkpoints by their ops, and each op that has an expansion by that."""
    marks = (op.attributes.get(CHECKPOINT) for op in functions.bodies(module))
    taken = [mark.value.data for mark in marks if isinstance(mark, IntegerAttr)]
    numbers = itertools.count(max(taken, default=-1) + 1)
    waiting = functions.body(func)[::-1]
    while waiting:
        op = waiting.pop()
        if boundary.is_epilogue(op) or op.operator is autograd.call:
            reason = "it takes a function before autodiff, that neither writes nor returns a view"
            raise refusal(transform, op, reason)
        mark = op.attributes.get(CHECKPOINT)
        if op.operator is calls.call:
            new = outlining.splice(op, calls.callee(op, module).body.block, mark)
        elif op.operator is control.checkpoint:
            mark = IntegerAttr(next(numbers), i64) if mark is None else mark
            new = outlining.splice(op, op.regions[0].block, mark)
        elif op.operator is flow.associative_scan:
            new = _expand(op, functools.partial(associative_scan_of, op))
        else:
            op = gradients.tied_if_it_differs(op, module)
            with blaming(transform, op):
                new = _expand(op, expansion_of(op))
        waiting += reversed(new)


def _expand(op: Op, expansion: Rule | None) -> list[Op]:
    if expansion is None:
        return []
    before, new = op.prev_op, list[Any]()
    with Builder.before(op):
        values = call_rule(expansion, f"the expansion of {op.name}", *op.arguments)
    while (last := (new[-1] if new else op).prev_op) is not before:
        new.append(last)
    functions.replace_op(op, [y.ssa for y in flatten(values)])
    return new[::-1]


def is_users(operator: Operator) -> bool:
    """Whether a user has defined the op, so that neither we nor ATen know anything about it."""
    if isinstance(operator, Aten):
        return operator.overload.namespace != "aten"
    is_added = isinstance(operator, prim.Pointwise) and operator.spellings is not None
    return is_added or isinstance(operator, Emittable)


def rule_in(table: dict[Operator, Rule], op: Op) -> Rule | None:
    """Our rule for an op would not follow the gradient rule that a user has given it."""
    operator = op.operator
    if isinstance(operator, gradients.Tied) and is_users(operator.original):
        operator = operator.original
    return table.get(operator)


def refusal(transform: str, op: Op, reason: object) -> PassFailed:
    verb = "differentiate" if transform == "jvp" else "batch"
    operator = op.operator.original if isinstance(op.operator, gradients.Tied) else op.operator
    return PassFailed(f"{transform} cannot {verb} {operator.name}: {reason}", location_of(op))


@contextmanager
def blaming(transform: str, op: Op) -> Iterator[None]:
    try:
        yield
    except Unsupported as error:
        raise refusal(transform, op, error) from error
    except InvalidIR as error:
        raise refusal(transform, op, error.message) from error


def replace_main(module: ModuleOp, transformed: FuncOp) -> None:
    functions.replace_main(module, transformed)
    outlining.erase_unused_functions(module)
