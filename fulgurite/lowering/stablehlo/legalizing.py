"""Rewrites ops until each has a translation, and names those that are left."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation

from fulgurite.capture.emitting import emit
from fulgurite.dialects.prim.views import broadcast_to
from fulgurite.dialects.torch import flow
from fulgurite.dialects.torch.aten import Aten, map_arguments
from fulgurite.dialects.torch.decompositions import Declined
from fulgurite.dialects.torch.library import is_custom
from fulgurite.ir import functions
from fulgurite.ir.builder import Builder
from fulgurite.ir.errors import PassFailed, Unsupported
from fulgurite.ir.op import Effect, Op, module_of
from fulgurite.ir.operator import Rule
from fulgurite.ir.rewrite import replace
from fulgurite.ir.types import TensorType
from fulgurite.lowering.stablehlo import dialect
from fulgurite.lowering.stablehlo.expansions import expansion_of
from fulgurite.lowering.stablehlo.expansions.random import GENERATOR_OPS, is_seed
from fulgurite.lowering.stablehlo.flattening import move_to
from fulgurite.lowering.stablehlo.refusals import refuse
from fulgurite.lowering.stablehlo.translations import translation_of
from fulgurite.passes.decompose import decompose_op
from fulgurite.runtime.functions import flatten
from fulgurite.torch_internals.decompositions import pytorchs_decomposition

# PyTorch's rules may lead back to the op that they replace, as with other dtypes. Not more often.
_MAX_REPEATS = 2


def legalize(func: FuncOp, blocks: Sequence[Block]) -> None:
    """`blocks` are those of `func`. Each may use the values of those before it."""
    module = module_of(func)
    regions = [block for block in functions.blocks(func) if flow.is_flow(block.parent_op())]
    for op in (op for op in (block.parent_op() for block in regions) if isinstance(op, Op)):
        if not all(y.is_tensor for y in op.values):
            raise refuse([(op, "its backward needs a row for each trip, whose number is unknown")])
        if flow.holds_random_ops(op):
            raise refuse([(op, "it holds a random op")])
    blocks = [*blocks, *regions]
    # The CPU's rules would take a norm's statistics in f64, which accelerators are slow at or lack.
    move_to(func, torch.device("meta"))
    # With an explicit seed, a random op has no effect on the others, unless backward repeats one.
    repeats = any(op.operator in GENERATOR_OPS for op in functions.ops_of(blocks[0]))
    idle = (Effect.NONE,) if repeats else (Effect.NONE, Effect.RANDOM)
    for block in reversed(blocks):
        for op in reversed(functions.ops_of(block)):
            if not _erase_if_unused(op, idle) and not translation_of(op):
                decompose_op(module, op, None)
    move_to(func, torch.device("cpu"))
    problems = [problem for block in reversed(blocks) for problem in _legalize(module, block, idle)]
    if problems:
        raise refuse(problems[::-1])


def _erase_if_unused(op: Op, idle: Sequence[Effect]) -> bool:
    unused = op.effect in idle and not any(y.first_use for y in op.results)
    if unused:
        op.detach()
        op.erase()
    return unused


def _legalize(
    module: ModuleOp, block: Block, idle: Sequence[Effect]
) -> Iterator[tuple[Operation, str]]:
    """From last to first, so that a rule sees which results are used, and new ops come next."""
    origins: dict[Operation, tuple[Op, ...]] = {}
    done = functions.terminator(block)
    while (op := done.prev_op) is not None:
        assert isinstance(op, Op)
        if not op.regions and _erase_if_unused(op, idle):
            continue
        chain, before = (*origins.get(op, ()), op), op.prev_op
        reason = _unsupported_dtype(op)
        is_for_the_seed = is_seed(op) or op.operator in GENERATOR_OPS
        if not reason and (op.regions or translation_of(op) or is_for_the_seed):
            done = op
            continue
        if not reason and sum(x.operator is op.operator for x in chain) > _MAX_REPEATS:
            reason = "StableHLO has no such op, and it has no decomposition"
        if reason := reason or _rewrite(module, op):
            is_own = chain[0].operator is op.operator
            yield chain[0], reason if is_own else f"it needs {op.name}, but {reason}"
            done = op
        new = before.next_op if before else block.first_op
        while new is not None and new is not done:
            origins[new], new = chain, new.next_op


def _unsupported_dtype(op: Op) -> str | None:
    used = (*op.operands, *(y for y in op.results if y.first_use))
    dtypes = (getattr(x.type, "dtype", None) for x in used)
    # Attention's backward takes the state of a generator, which its expansion ignores.
    lacking = [x for x in dtypes if x and x not in dialect.ELEMENT_TYPES and x != torch.uint64]
    return f"{lacking[0]} is not supported" if lacking else None


def _rewrite(module: ModuleOp, op: Op) -> str | None:
    """Replace the op, or say why not."""
    if decompose_op(module, op, None) is None:
        return None
    rules = [rule for rule in (expansion_of(op), _pytorchs_rule(op)) if rule]
    reason = "its decomposition does not take these arguments"
    for rule in rules:
        try:
            if _apply(rule, op):
                return None
        except Unsupported as error:
            reason = str(error)
    if rules:
        return reason
    if is_custom(op) or not op.name.startswith(("torch.", "prim.")):
        return "it has no decomposition; give it one with @fulgurite.decomposition"
    return "StableHLO has no such op, and it has no decomposition"


def _apply(rule: Rule, op: Op) -> bool:
    """As for a decomposition, except that None can stand for a result that nothing uses."""
    types = op.result_types
    with Builder.before(op):
        try:
            made = rule(types[0] if len(types) == 1 else types, *op.arguments)
        except Declined:
            return False
        if made is None or made is NotImplemented:
            return False
        values: list[Any] = [None] * len(types)
        for index, (value, result) in enumerate(zip(flatten(made), op.results, strict=False)):
            if result.first_use and isinstance(result.type, TensorType):
                if value is None:
                    return False
                values[index] = broadcast_to(value.to(result.type.dtype), result.type.shape)
    replace(op, values)
    return True


def _pytorchs_rule(op: Op) -> Rule | None:
    operator = op.operator
    if not isinstance(operator, Aten) or operator.written or not op.results:
        return None
    if (function := pytorchs_decomposition(operator.overload)) is None:
        return None
    first, names = operator.first_keyword, list(operator.positions)

    def call(*arguments: Any) -> Any:
        named = zip(names[first:], arguments[first:], strict=True)
        return function(*arguments[:first], **dict(named))

    def rule(out: Any, *arguments: Any) -> Any:
        try:
            return emit(
                call, *map_arguments(lambda leaf: leaf, arguments)
            )  # With lists for tuples.
        except (PassFailed, RuntimeError, AssertionError) as error:
            reason = getattr(error, "message", str(error)).partition("\n")[0]
            raise Unsupported(f"PyTorch's decomposition fails: {reason}") from error

    return rule
