"""Symbolic numbers, and fake tensors."""

from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch._guards import Source
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

NEEDS_REAL_DATA = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
)


@dataclass(frozen=True)
class _Named(Source):
    """Where a symbol comes from. Dynamo's sources would import all of Dynamo."""

    _name_template: str = ""  # pyright: ignore[reportIncompatibleMethodOverride]


def new_symbol(env: ShapeEnv, name: str, hint: int | float, *, is_size: bool) -> Any:
    """A SymInt or SymFloat whose comparisons follow `hint` and leave guards in `env`."""
    source = _Named(name)
    create = env.create_symbol if is_size else env.create_unspecified_symbol
    expr = create(hint, source, DimDynamic.DYNAMIC)  # pyright: ignore
    if isinstance(hint, float):
        return env.create_symfloatnode(expr, hint=hint, source=source)
    return env.create_symintnode(expr, hint=hint, source=source)


def boxed_float(placeholder: torch.fx.Node) -> Any:
    """The changing float that Dynamo passes inside this tensor, or None."""
    is_boxed = getattr(placeholder.meta.get("grapharg"), "pass_arg_as_tensor", False)
    number = getattr(placeholder.meta["example_value"], "item_memo", None)
    return number if is_boxed and isinstance(number, torch.SymFloat) else None


def expression_of(scalar: Any) -> sympy.Basic:
    return scalar.node.expr


def hint_of(scalar: Any) -> Any:
    """The example value of a symbolic scalar; None if it depends on tensor data."""
    return scalar.node.hint


def conditions_on(scalar: Any) -> list[sympy.Basic]:
    """What the tracing that made a symbolic scalar has taken to be true, of any of its symbols."""
    env = scalar.node.shape_env
    conditions = [env.replace(guard.expr) for guard in env.guards]
    # A range that the user has given decides comparisons without a guard.
    for symbol, bounds in env.var_to_range.items():
        for relation, bound in ((sympy.Ge, bounds.lower), (sympy.Le, bounds.upper)):
            if bound.is_Integer and abs(bound) < 2**62:
                conditions.append(relation(env.replace(symbol), bound, evaluate=False))
    return conditions
