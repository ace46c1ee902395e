"""PyTorch's functional collectives. One op starts a transfer, and another waits for its result.

A start has an effect on its process group, so no pass drops, merges or reorders it. Starts on
different groups keep their order too: two ranks that share both groups would otherwise each wait
for what the other has yet to start. Given one order of starts, a wait may stand anywhere.
"""

from xdsl.ir import Operation
from xdsl.traits import Resource

from fulgurite.dialects.torch.aten import Aten, operator_of
from fulgurite.ir.functions import users
from fulgurite.ir.interfaces import fold
from fulgurite.ir.op import Op, producer
from fulgurite.ir.traits import ANYTHING, RESOURCES, NamedResource
from fulgurite.ir.value import Value
from fulgurite.torch_internals.distributed import WAITS

_NAMESPACES = ("_c10d_functional", "_c10d_functional_autograd", "c10d_functional", "_dtensor")
# Waiting for one end of an exchange too early would deadlock. The last gives a tensor subclass.
_LEFT_TO_EAGER = ("isend", "irecv", "batch_p2p_ops", "_wrap_tensor_autograd")
_TRANSFERS = NamedResource("transfers in flight")


def is_left_to_eager(overload: object) -> bool:
    namespace, name, *_ = str(overload).split(".")
    return namespace in _NAMESPACES and name in _LEFT_TO_EAGER


def communicates(op: Operation) -> bool:
    operator = op.operator if isinstance(op, Op) else None
    return isinstance(operator, Aten) and operator.overload.namespace in _NAMESPACES


def is_wait(op: Operation) -> bool:
    return communicates(op) and op.name.endswith(".wait_tensor.default")


def is_start(op: Operation) -> bool:
    return communicates(op) and not is_wait(op)


def waits_of(op: Op) -> list[Op]:
    """Those of a start, if nothing else gets one of its results."""
    readers = [list(users(result)) for result in op.results] if is_start(op) else []
    waits = [x for x, *others in filter(None, readers) if is_wait(x) and not others]
    return waits if len(waits) == len(readers) else []  # pyright: ignore[reportReturnType]


def start_of(op: Op) -> Op | None:
    """The start that has this op among its waits."""
    start = producer(op.operands[0]) if is_wait(op) else None
    return start if start and waits_of(start) else None


def is_all_gather(op: Op) -> bool:
    """Whether it starts one, whose result only a wait gets."""
    return op.name.endswith(".all_gather_into_tensor.default") and bool(waits_of(op))


def has_to_block(op: Op) -> bool:
    """Whether anything but a wait gets a result, which a kernel could then read half written."""
    return is_start(op) and not waits_of(op)


def group_of(start: Op) -> str | None:
    has_one = "group_name" in start.operator.positions
    return str(start.argument("group_name")) if has_one else None


def _resource(op: Op) -> Resource:
    if is_wait(op):
        return _TRANSFERS
    group = group_of(op)
    return ANYTHING if group is None else NamedResource(f"process group {group}")


RESOURCES.update((f"torch.{namespace}", _resource) for namespace in _NAMESPACES)


@fold(*map(operator_of, WAITS))
def _wait_twice(op: Op, x: Value) -> Value | None:
    source = producer(x)
    return x if source and is_wait(source) and x.type == op.values[0].type else None
