"""Lays the ops of a traced pattern over those of a program, from the results upwards."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from fulgurite.dialects.torch.aten import Aten, aten
from fulgurite.ir import functions
from fulgurite.ir.op import Op, producer
from fulgurite.ir.value import Value

# An argument in the pattern, and what the program has in its place.
Pair: TypeAlias = tuple[Any, Any]
# For each way in which the two of a pair can agree, the pairs that then have to.
Step: TypeAlias = Callable[[Any, Any], Iterable[Sequence[Pair]]]


def alignments(start: Iterable[Pair], step: Step) -> Iterator[list[Pair]]:
    """All the pairs of each way in which those of `start` agree."""
    attempts: list[tuple[list[Pair], dict[Pair, None]]] = [(list(start), {})]
    while attempts:
        waiting, done = attempts.pop()
        if not (waiting := [pair for pair in waiting if pair not in done]):
            yield list(done)
            continue
        first, *rest = waiting
        ways = reversed(list(step(*first)))
        attempts += (([*more, *rest], done | {first: None}) for more in ways)


def commuted(op: Op, arguments: Sequence[Any]) -> Iterator[Sequence[Any]]:
    """The arguments of an op, in each order that gives the same result."""
    yield arguments
    is_sum = op.operator is aten("add.Tensor") and arguments[2] == 1
    if is_sum or op.operator is aten("mul.Tensor"):
        yield arguments[1], arguments[0], *arguments[2:]


def is_glue(op: Op) -> bool:
    """Views, copies and casts: a function gives more or fewer with other ranks and dtypes."""
    if not isinstance(op.operator, Aten) or not op.operator.gives_one_tensor:
        return False
    return op.operator.is_view or op.operator.short_name in ("_to_copy", "clone")


def upstream(value: Value, passes: Callable[[Op], bool] = is_glue) -> list[Value]:
    """The value, and then each that it is made of through such ops."""
    chain = [value]
    while (op := producer(chain[-1])) is not None and passes(op):
        chain.append(Value(op.operands[0]))
    return chain


def downstream(value: Value) -> list[Value]:
    """The value, and all that glue makes of it."""
    readers = (op for op in functions.users(value.ssa) if isinstance(op, Op) and is_glue(op))
    return [value, *(y for op in readers for y in downstream(op.values[0]))]


def identity(value: Value) -> Hashable:
    """Each reader gets its own cast under autocast, and its own `detach` under `no_grad`."""
    *made, source = upstream(value)
    ops = filter(None, map(producer, made))
    return source, *((op.operator, op.properties["args"]) for op in ops)


def index_of(result: Value) -> int:
    return result.ssa.index  # pyright: ignore[reportAttributeAccessIssue]
