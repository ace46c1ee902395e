"""`prim.linear_scan`, the recurrence of state-space models, linear RNNs and moving averages."""

from collections.abc import Sequence
from typing import Any

import torch

from fulgurite.dialects.prim.base import FLOATS, Kind, check_dim, check_tensor, primitive
from fulgurite.dialects.prim.combining import level_of_tree
from fulgurite.dialects.prim.movement import cat, check_same_except, pad
from fulgurite.dialects.prim.views import reshape_to, slice, with_size
from fulgurite.ir import sizes
from fulgurite.ir.builder import shape_env
from fulgurite.ir.errors import InvalidIR, require
from fulgurite.ir.operator import gradient
from fulgurite.ir.transforms import TangentOf, batched_alike, tangent
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Value


def _in_order(factors: Sequence[Any], terms: Sequence[Any], reverse: bool) -> list[Any]:
    """The states, step by step. It takes tensors or `Value`s."""
    direction = -1 if reverse else 1
    first, *later = terms[::direction]
    states = [first]
    for factor, term in zip(factors[::direction], later, strict=True):
        states.append(factor * states[-1] + term)
    return states[::direction]


def _scan(a: torch.Tensor, b: torch.Tensor, dim: int, reverse: bool) -> torch.Tensor:
    return torch.stack(_in_order(a.unbind(dim), b.unbind(dim), reverse), dim)


@primitive("linear_scan", Kind.SCAN, _scan, cost=2, exact=True, optional=True)
def linear_scan(a: Value, b: Value, dim: int, reverse: bool = False) -> TensorType:
    """Along `dim`, `y[0] = b[0]` and `y[t + 1] = a[t] * y[t] + b[t + 1]`.

    So `a` is one shorter than `b`. In `reverse`, it starts from the last of `b`, and
    `y[t] = a[t] * y[t + 1] + b[t]`. For a target that lacks it, `fuse` expands it to a tree.
    """
    check_tensor(b, FLOATS)
    check_tensor(a, (b.dtype,))
    check_dim(a, dim)
    check_dim(b, dim)
    check_same_except(a, b, dim)
    require(type(reverse) is bool, f"needs true or false for reverse, got {reverse}")
    steps = a.shape[dim]
    if not (shape_env().equal(steps + 1, b.shape[dim]) and shape_env().at_most(1, steps)):
        raise InvalidIR(f"needs two terms or more, and one factor less, got {a} and {b}")
    return b.type.replace(grad=a.grad or b.grad)


def _before_steps(y: Value, dim: int, reverse: bool) -> Value:
    """The elements that the factors multiply."""
    return slice(y, dim, int(reverse), y.shape[dim] - 1 + int(reverse))


@gradient(linear_scan)
def _(grad: Value, out: Value, a: Value, b: Value, dim: int, reverse: bool) -> Any:
    by_b = linear_scan(a, grad, dim, not reverse)
    return _before_steps(by_b, dim, not reverse) * _before_steps(out, dim, reverse), by_b


@tangent(linear_scan)
def _(tangent_of: TangentOf, out: Value, a: Value, b: Value, dim: int, reverse: bool) -> Value:
    terms = tangent_of(b)
    if (of_a := tangent_of(a)) is not None:
        made = _at_steps(of_a * _before_steps(out, dim, reverse), dim, reverse)
        terms = made if terms is None else terms + made
    return linear_scan(a, terms, dim, reverse)


batched_alike(linear_scan)


def _at_steps(x: Value, dim: int, reverse: bool, count: Any = 1) -> Value:
    """With zeros where the scan starts."""
    return pad(x, dim, *((0, count) if reverse else (count, 0)), 0.0)


def as_tree(a: Value, b: Value, dim: int, reverse: bool = False) -> Value:
    """What `linear_scan` computes, in other ops. For a symbolic length, it assumes a bound."""
    return _tree(_at_steps(a, dim, reverse), b, dim, reverse)


def _tree(a: Value, b: Value, dim: int, reverse: bool) -> Value:
    """Each term has a factor here. A scan over the groups gives the state that enters each."""
    shape, length = b.shape, b.shape[dim]
    groups, fan_in = level_of_tree(length)
    if (missing := sizes.normalize(groups * fan_in - length)) != 0:
        a, b = (_at_steps(x, dim, not reverse, missing) for x in (a, b))
    a, b = (reshape_to(x, (*shape[:dim], groups, fan_in, *shape[dim + 1 :])) for x in (a, b))
    factors, terms = ([slice(x, dim + 1, at, at + 1) for at in range(fan_in)] for x in (a, b))
    first, last = (-1, 0) if reverse else (0, -1)
    entry = factors.pop(first)
    if groups != 1:
        product = entry
        for factor in factors[:: -1 if reverse else 1]:
            product = factor * product
        totals = _tree(product, _in_order(factors, terms, reverse)[last], dim, reverse)
        terms[first] += entry * _before_steps(_at_steps(totals, dim, reverse), dim, reverse)
    states = cat(_in_order(factors, terms, reverse), dim + 1)
    states = reshape_to(states, with_size(shape, dim, groups * fan_in))
    start = missing if reverse else 0
    return reshape_to(slice(states, dim, start, start + length), shape)
