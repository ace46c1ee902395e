"""Writes a few elements of an argument in place, such as one position of a cache of keys.

As a value, the result is a copy of the whole argument. In place, the write keeps what it replaced,
so that a graph which fails later has still changed nothing.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block

from fulgurite.dialects.torch import boundary
from fulgurite.ir import functions, layouts
from fulgurite.ir.functions import storage_root
from fulgurite.ir.op import Op
from fulgurite.ir.value import Value

Undo = list[Callable[[], object]]
aten = torch.ops.aten


def _index_copy(undo: Undo, x: torch.Tensor, dim: int, index: Any, source: Any) -> torch.Tensor:
    x = x.data  # The write-back counts the write.
    undo.append(functools.partial(x.index_copy_, dim, index, x.index_select(dim, index)))
    return x.index_copy_(dim, index, source)


def _index_put(undo: Undo, x: torch.Tensor, indices: Any, *rest: Any) -> torch.Tensor:
    x = x.data
    undo.append(functools.partial(aten.index_put_, x, indices, aten.index(x, indices)))
    return aten.index_put_(x, indices, *rest)


IN_PLACE = {
    "torch.aten.index_copy.default": _index_copy,
    "torch.aten.index_put.default": _index_put,
}


def take_back(undo: Undo) -> None:
    while undo:
        undo.pop()()


def scatters_in_place(block: Block) -> set[Op]:
    """The ops of @main that replace an argument which nothing else reads."""
    main, ops = block.parent_op(), functions.ops_of(block)
    if not isinstance(main, FuncOp) or any(value.grad for op in ops for value in op.values):
        return set()
    leaving = [op.operands[0] for op in ops if op.operator is boundary.result]
    leaving = list(map(storage_root, (*leaving, *functions.returned(main))))
    found: set[Op] = set()
    for x, strides in zip(main.args, functions.argument_strides(main), strict=True):
        match [user for user in functions.users(x) if not boundary.is_plain_write(user)]:
            case [Op() as op] if op.name in IN_PLACE and op.operands[0] is x:
                shape, result = Value(x).shape, op.results[0]
                is_dense = layouts.same_layout(shape, strides or (), layouts.dense_strides(shape))
                if is_dense and boundary.destination_of(result) is x and leaving.count(result) == 1:
                    found.add(op)
    return found
