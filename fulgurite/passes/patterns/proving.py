"""The second, exact step of matching: the pattern, traced on the very arguments, gives these ops.

It allows only for differences that change neither a value nor a gradient.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from fulgurite.capture.emitting import Trace
from fulgurite.dialects.torch.aten import Aten
from fulgurite.ir import sizes
from fulgurite.ir.literals import literal_key
from fulgurite.ir.op import Op, producer
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.value import Value
from fulgurite.passes.patterns.aligning import (
    Pair,
    alignments,
    commuted,
    identity,
    index_of,
    upstream,
)
from fulgurite.runtime.functions import flatten

_RESHAPES = {"view", "alias", "clone", "expand", "slice.Tensor", "unsqueeze"}
_RESHAPES |= {"squeeze", "squeeze.dim", "squeeze.dims"}
# The result's type says all that these do.
_TYPE_OPTIONS = {"dtype", "layout", "device", "pin_memory", "non_blocking", "memory_format"}


def only_reshapes(op: Op) -> bool:
    """Whether it keeps all elements in their order. Strides decide which of these ops there are."""
    is_listed = isinstance(op.operator, Aten) and op.operator.short_name in _RESHAPES
    return is_listed and Value(op.operands[0]).numel == op.values[0].numel


class Proof:
    def __init__(self, trace: Trace, arguments: Sequence[Any], facts: ShapeEnv) -> None:
        """The trace may have been made for other values of the same types."""
        given = [x for x in arguments if isinstance(x, Value)]
        self._bound = dict(zip(map(Value, trace.block.args), given, strict=True))
        self._own, self._facts = flatten(trace.returned), facts

    def of(self, results: Sequence[Value]) -> list[tuple[Op | None, Op]] | None:
        """The program's ops that give the results, each with the pattern's. A reshape has none."""
        if len(results) != len(self._own):
            return None
        pairs = next(alignments(zip(self._own, results, strict=True), self._step), None)
        if pairs is None:
            return None
        found: list[tuple[Op | None, Any]] = []
        for x, y in pairs:
            if own := producer(upstream(x, only_reshapes)[-1]):
                *reshapes, op = map(producer, upstream(y, only_reshapes))
                found += [(own, op), *((None, reshape) for reshape in reshapes)]
        return list(dict.fromkeys(found))

    def _step(self, x: Value, y: Value) -> Iterator[Sequence[Pair]]:
        if not self._same_type(x, y):
            return
        x, y = (upstream(value, only_reshapes)[-1] for value in (x, y))
        if x in self._bound:
            if identity(upstream(self._bound[x], only_reshapes)[-1]) == identity(y):
                yield ()
            return
        own, op = producer(x), producer(y)
        if own is None or op is None or index_of(x) != index_of(y) or not self._same_type(x, y):
            return
        (name, wanted), (other_name, given) = _spelling(own), _spelling(op)
        for arguments in commuted(op, given) if name == other_name else ():
            pairs: list[Pair] = []
            if self._agree(wanted, arguments, pairs, as_floats=_computes_in_floats(op)):
                yield pairs

    def _same_type(self, x: Value, y: Value) -> bool:
        if x.type == y.type or not (x.is_tensor and y.is_tensor):
            return x.type == y.type
        is_alike = x.ndim == y.ndim and x.type.replace(shape=y.shape) == y.type
        return is_alike and all(map(self._facts.proves_equal, x.shape, y.shape))

    def _agree(self, a: Any, b: Any, pairs: list[Pair], *, as_floats: bool) -> bool:
        """Whether the constants in two arguments do. Their values are added to `pairs`."""
        if isinstance(a, Value) and isinstance(b, Value):
            pairs.append((a, b))
            return True
        if isinstance(a, tuple | list) and isinstance(b, tuple | list):
            items = zip(a, b, strict=False)
            return len(a) == len(b) and all(
                self._agree(x, y, pairs, as_floats=as_floats) for x, y in items
            )
        if all(type(x) is int or sizes.is_symbolic(x) for x in (a, b)):
            return self._facts.proves_equal(a, b)
        if as_floats and {type(a), type(b)} == {int, float}:
            return a == b and "-0.0" not in (repr(a), repr(b))
        return literal_key(a) == literal_key(b)


def _computes_in_floats(op: Op) -> bool:
    """Then it takes 2 as it does 2.0."""
    tensors = [x for x in map(Value, op.operands) if x.is_tensor]
    is_pointwise = isinstance(op.operator, Aten) and op.operator.is_pointwise
    return is_pointwise and bool(tensors) and all(x.dtype.is_floating_point for x in tensors)


def _spelling(op: Op) -> tuple[str, Sequence[Any]]:
    """The op's name and arguments, in one form for the ways to write the same call."""
    arguments = op.arguments
    if not isinstance(op.operator, Aten) or op.operator.overload.namespace != "aten":
        return op.name, arguments
    x, name = (flatten(arguments) or [None])[0], op.operator.short_name
    rank = x.ndim if isinstance(x, Value) and x.is_tensor else 0
    if name in ("t", "transpose.int", "permute") and rank:
        order = [dim % rank for dim in (arguments[1] if name == "permute" else range(rank))]
        if name != "permute":
            a, b = arguments[1:] or (0, -1)
            order[a], order[b] = order[b], order[a]
        return "permute", (x, order)
    # An op that adds a dimension counts those of its result.
    counts_operands = rank and all(y.ndim <= rank for y in op.values if y.is_tensor)

    def normalized(parameter: str, argument: Any) -> Any:
        if parameter == "dim" and counts_operands:
            return [dim % rank if type(dim) is int else dim for dim in flatten(argument)]
        return None if parameter in _TYPE_OPTIONS else argument

    return name, list(map(normalized, op.operator.positions, arguments))
