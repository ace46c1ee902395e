"""PyTorch's symbols for numbers that depend on data. It calls them unbacked: they have no hint."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import sympy
import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    ShapeEnv,
    _constrain_range_for_size,
    expect_true,
    free_unbacked_symbols,
)

# Raised where code needs the value of such a number.
UNDECIDED = GuardOnDataDependentSymNode
CHECKS = (torch._check, torch._check_is_size)
_MEMOS = ("nonzero_memo", "item_memo", "unique_memo", "unique_consecutive_memo")


class KeepingSymbols(ShapeEnv):
    """Once it has asserted `u0 == 5`, PyTorch would write 5 for `u0`, in some shapes only."""

    allow_scalar_outputs: Any = False
    allow_dynamic_output_shape_ops: Any = False

    def __init__(self) -> None:
        # The settings are a part of the key under which PyTorch keeps what Dynamo has inferred.
        super().__init__(allow_scalar_outputs=True, allow_dynamic_output_shape_ops=True)

    def _set_replacement(self, a: Any, tgt: Any, msg: str) -> None:
        if not (free_unbacked_symbols(a) or free_unbacked_symbols(sympy.sympify(tgt))):
            super()._set_replacement(a, tgt, msg)


def new_number(env: ShapeEnv, kind: type, *, is_size: bool) -> Any:
    with env.ignore_fresh_unbacked_symbols():
        number = env.create_unbacked_symfloat() if kind is float else env.create_unbacked_symint()
    if is_size:
        _constrain_range_for_size(number)  # pyright: ignore[reportArgumentType]
    return number


@contextlib.contextmanager
def making_symbols(env: KeepingSymbols) -> Iterator[list[sympy.Symbol]]:
    """Meanwhile an op such as `nonzero` runs on fakes. The list then gets the new symbols."""
    before, fresh = env.allow_dynamic_output_shape_ops, list[sympy.Symbol]()
    env.allow_dynamic_output_shape_ops = True
    env.pending_fresh_unbacked_symbols.clear()
    try:
        yield fresh
    finally:
        env.allow_dynamic_output_shape_ops = before
    fresh += env.pending_fresh_unbacked_symbols


def forget_counts(tensors: Iterable[Any]) -> None:
    """A fake keeps its symbol until its version changes, which a write through `.data` leaves."""
    for x in tensors:
        for name in _MEMOS if isinstance(x, FakeTensor) else ():
            setattr(x, name, None)


def forget_number(fake: Any) -> None:
    """For a number in an input on the CPU, Dynamo would guard on its value."""
    memo: Any = fake.item_memo
    if (
        isinstance(memo, torch.SymInt | torch.SymFloat | torch.SymBool)
        and memo.node.hint is not None
    ):
        fake.item_memo = None


def is_constant(x: torch.Tensor) -> bool:
    """Whether a fake knows its data, as that of `torch.tensor(3)` does."""
    return getattr(x, "constant", None) is not None


def upper_bound(env: ShapeEnv, symbol: sympy.Symbol) -> int | None:
    bound = env.var_to_range[symbol].upper
    return int(bound) if bound.is_Integer and bound < 2**62 else None


def take_as_true(condition: Any) -> None:
    expect_true(condition)


def count_assertions(env: ShapeEnv) -> int:
    return env.num_deferred_runtime_asserts


def assertions(env: ShapeEnv) -> list[sympy.Basic]:
    """What shape functions have taken to be true of such numbers, and expect to be checked."""
    return [each.expr for group in env.deferred_runtime_asserts.values() for each in group]
