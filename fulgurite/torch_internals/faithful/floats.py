"""Arithmetic on a float that changes, which Dynamo does as if on real numbers."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx.experimental.sym_node import SymNode
from torch.fx.passes import runtime_assert

from fulgurite.torch_internals.faithful.patching import Correction, around, leave_to_eager


def corrections() -> Iterator[Correction]:
    for kind in (torch.SymInt, torch.SymFloat):
        for name in ("__floordiv__", "__rfloordiv__", "__mod__", "__rmod__"):
            yield around(kind, name, _of_integers)
    for name in ("add", "sub", "mul", "eq", "ne", "lt", "le", "gt", "ge", "sym_max", "sym_min"):
        yield around(SymNode, name, functools.partial(_step_by_step, name))
    yield around(runtime_assert, "_get_sym_val", _unless_rounded)


def _of_integers(divide: Any, a: Any, b: Any) -> Any:
    if any(isinstance(x, float | torch.SymFloat) for x in (a, b)):
        leave_to_eager(
            "// or % of a float that changes",
            "Dynamo would take 1.0 // 0.1 for 10, and any remainder for an integer.",
        )
    return divide(a, b)


def _step_by_step(name: str, operation: Any, a: SymNode, b: SymNode) -> SymNode:
    """Sympy would make `0.3 * n` of `n * 0.1 * 3`, and 0 of `t - t`, in guards and in sizes.

    It does not look into a float division, and one by 1.0 changes no value.
    """

    def sealed(x: SymNode, *, always: bool = False) -> SymNode:
        is_open = always or x.expr.is_Add or x.expr.is_Mul or x.expr.is_Pow
        return x.float_truediv(x.wrap_float(1.0)) if is_open else x

    if a.pytype is not float or b.pytype is not float:
        return operation(a, b)
    # Dynamo compares each new number with itself. No guard can ask that of one from a tensor.
    if a is b and a.hint is None and name in ("eq", "ne"):
        return operation(a, b)
    a, b = sealed(a), sealed(b)
    return operation(a, sealed(b, always=a.expr == b.expr))


def _unless_rounded(expression_of: Any, node: torch.fx.Node) -> Any:
    """Dynamo merges nodes whose expressions simplify alike, such as `(t + 1e16) - 1e16` and `t`."""
    expression = expression_of(node)
    symbols = getattr(expression, "free_symbols", ())
    is_rounded = node.op == "call_function" and not all(symbol.is_integer for symbol in symbols)
    return None if is_rounded else expression
