"""Keeps the errors that eager raises, and that compiled code would step around."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation

from fulgurite import torch_internals as internals
from fulgurite.dialects.torch import boundary
from fulgurite.dialects.torch.aten import Aten, flatten
from fulgurite.dialects.torch.decompositions import DECOMPOSITIONS
from fulgurite.dialects.torch.fakes import SYMBOLIC
from fulgurite.dialects.torch.library import is_library_call
from fulgurite.ir import functions
from fulgurite.ir.builder import Builder
from fulgurite.ir.literals import Literal
from fulgurite.ir.op import Effect, Op
from fulgurite.ir.value import Value, is_tensor
from fulgurite.lowering.capture.probing import run_on_examples

_DIVISIONS = ("div", "floor_divide", "fmod", "remainder")
# A larger number among the arguments may be the size of the result.
_LARGEST_PROBED = 64


def keep_what_may_fail(module: ModuleOp, block: Block) -> None:
    """An unused op still raises at a bad index or a zero divisor."""
    needed: set[Operation | Block] = {functions.terminator(block)}
    for op in reversed(list(block.ops)):
        if isinstance(op, Op) and op not in needed:
            if op.effect is Effect.NONE and not _may_fail(op):
                continue
            if op.effect is Effect.NONE and op.next_op is not None:
                with Builder(module, op.next_op):
                    boundary.evaluate(op.values[0])
        if not _needs_only_shapes(op):
            needed.update(operand.owner for operand in op.operands)


def _needs_only_shapes(op: Operation) -> bool:
    return "_like." in op.name or ".new_" in op.name


def _may_fail(op: Op) -> bool:
    if not isinstance(op.operator, Aten) or op.operator.is_view or not op.results:
        return False
    if not any(is_tensor(Value(x)) for x in op.operands):
        return False
    if op.operator.overload.overloadpacket.__name__ in _DIVISIONS:
        return not op.values[0].dtype.is_floating_point
    if _is_pointwise(op.operator):
        return False
    indices = (
        x for x in map(Value, op.operands[1:]) if is_tensor(x) and not x.dtype.is_floating_point
    )
    return any(indices) or not (op.name in DECOMPOSITIONS or is_library_call(op))


def _is_pointwise(operator: Aten) -> bool:
    return torch.Tag.pointwise in operator.overload.tags


def eager_refusal(operator: Aten, arguments: Sequence[Any]) -> str | None:
    """Why the real kernel rejects these dtypes or scalars, which its shape function may accept."""
    leaves = flatten(arguments)
    dtypes = {leaf.dtype for leaf in leaves if isinstance(leaf, torch.Tensor)}
    if operator.effect is not Effect.NONE or dtypes <= {torch.float32}:
        return None
    numbers: list[Any] = [leaf for leaf in leaves if isinstance(leaf, (int, *SYMBOLIC))]
    if any(isinstance(number, SYMBOLIC) for number in numbers):
        return None
    if not _is_pointwise(operator) and any(number > _LARGEST_PROBED for number in numbers):
        return None
    return _probe(operator, Literal(_converted(_describe, arguments)))


class _Ones(tuple[int, torch.dtype, torch.device]):
    """A tensor of one element, by its rank, dtype and device."""


def _describe(leaf: Any) -> Any:
    return _Ones((leaf.ndim, leaf.dtype, leaf.device)) if isinstance(leaf, torch.Tensor) else leaf


def _converted(convert: Any, argument: Any) -> Any:
    if type(argument) in (tuple, list):
        return tuple(_converted(convert, item) for item in argument)
    return convert(argument)


@functools.lru_cache(maxsize=4096)
def _probe(operator: Aten, described: Literal) -> str | None:
    def example(leaf: Any) -> Any:
        if not isinstance(leaf, _Ones):
            return leaf
        rank, dtype, device = leaf
        # Zero is the one valid index, and the one invalid divisor.
        return torch.full((1,) * rank, int(_is_pointwise(operator)), dtype=dtype, device=device)

    with internals.on_real_tensors(), warnings.catch_warnings(action="ignore"):
        try:
            run_on_examples(operator, _converted(example, described.value))
        except (RuntimeError, IndexError, ValueError) as error:
            # Other ops may only be objecting to the shapes of the example.
            if isinstance(error, NotImplementedError) or _is_pointwise(operator):
                return str(error).partition("\n")[0]
    return None
