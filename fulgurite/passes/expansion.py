"""Expands ops of other dialects, `prim.reduce`, and the scans that run as trees."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp

from fulgurite import targets
from fulgurite.dialects import prim
from fulgurite.dialects.prim import scans
from fulgurite.dialects.prim.combining import as_tree
from fulgurite.dialects.torch import flow, outlining
from fulgurite.dialects.torch.custom.definitions import Defined
from fulgurite.ir import functions
from fulgurite.ir.builder import Builder, Provenance
from fulgurite.ir.op import Effect, Op
from fulgurite.ir.operator import GRADIENTS
from fulgurite.ir.rewrite import apply_patterns
from fulgurite.ir.rules import call_rule
from fulgurite.ir.types import has_grad
from fulgurite.ir.value import OPERATORS, Value
from fulgurite.passes.flow.residuals import yield_residuals


def expand_for_gradients(module: ModuleOp) -> None:
    """An op without a gradient rule is differentiated through its expansion."""
    expand_associative_scans(module)
    expand(module, lambda op: _has_grad(op) and op.name not in GRADIENTS, lambda new: True)
    ops = [op for op in functions.bodies(module) if _has_grad(op)]
    expand_reductions(ops)
    for op in reversed(list(filter(flow.is_flow, ops))):
        yield_residuals(op)


def expand_associative_scans(module: ModuleOp) -> None:
    for op in [op for op in functions.bodies(module) if op.operator is flow.associative_scan][::-1]:
        with Builder.before(op):
            functions.replace_op(op, [y.ssa for y in associative_scan_of(op, *op.arguments)])


def associative_scan_of(op: Op, *arguments: Any) -> Sequence[Value]:
    from fulgurite.passes.flow import associative  # It needs `vmap`, which imports this module.

    return associative.expansion(op, *arguments)


def expand_reductions(ops: Iterable[Op]) -> None:
    for op in [op for op in ops if op.operator is prim.reduce]:
        with Builder.before(op) as builder:
            builder.provenance = Provenance.of(op)
            tree = as_tree(*op.arguments)
        functions.replace_op(op, [y.ssa for y in tree])


def expand_scans(ops: Iterable[Op], target: str) -> None:
    """Those that `target` has no serial loop for."""
    for op in [op for op in ops if op.operator is prim.linear_scan]:
        if not runs_scans(target, op.values[0].device):
            with Builder.before(op):
                functions.replace_op(op, [scans.as_tree(*op.arguments).ssa])


def runs_scans(target: str, device: torch.device) -> bool:
    chosen = targets.choose(target, device)
    return not isinstance(chosen, str) and prim.linear_scan.name in chosen.optional_ops


def expand_for_kernels(module: ModuleOp) -> None:
    """A random op stays inside: once decomposed, it would not sample what `@reference` does."""
    expand_associative_scans(module)
    expand(
        module,
        lambda op: not _has_grad(op) or op.name not in GRADIENTS,
        lambda new: new.effect is not Effect.RANDOM,
    )


def _has_grad(op: Op) -> bool:
    return any(map(has_grad, op.result_types))


def expand(module: ModuleOp, wants: Callable[[Op], bool], may_emit: Callable[[Op], bool]) -> None:
    def expansion(op: Any, *arguments: Any) -> Any:
        if not wants(op):
            return None
        before, what = op.prev_op, f"the expansion of {op.name}"
        values, new = call_rule(op.operator.expansion, what, *arguments), op.prev_op
        while new is not before:
            if not may_emit(new):
                return None
            new = new.prev_op
        return values

    known = {x for x in OPERATORS.values() if isinstance(x, Defined) and x.expansion}
    if known and any(op.operator in known for op in functions.bodies(module)):
        apply_patterns(module, dict.fromkeys(known, (expansion,)))
        outlining.inline(module)  # A region may have held calls.
