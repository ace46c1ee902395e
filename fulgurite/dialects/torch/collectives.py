"""PyTorch's functional collectives. As ops with an effect, they keep their number and order."""

from collections.abc import Callable, Sequence
from typing import Any

from xdsl.ir import Operation

from fulgurite import torch_internals as internals
from fulgurite.dialects.torch.aten import Aten
from fulgurite.ir.functions import users
from fulgurite.ir.op import Op

_NAMESPACES = ("_c10d_functional", "_c10d_functional_autograd", "c10d_functional", "_dtensor")
# Waiting for one end of an exchange too early would deadlock. The last gives a tensor subclass.
_LEFT_TO_EAGER = ("isend", "irecv", "batch_p2p_ops", "_wrap_tensor_autograd")


def is_left_to_eager(overload: object) -> bool:
    namespace, name, *_ = str(overload).split(".")
    return namespace in _NAMESPACES and name in _LEFT_TO_EAGER


def communicates(op: Operation) -> bool:
    operator = op.operator if isinstance(op, Op) else None
    return isinstance(operator, Aten) and operator.overload.namespace in _NAMESPACES


def _is_wait(op: Operation) -> bool:
    return communicates(op) and op.name.endswith(".wait_tensor.default")


def has_to_block(op: Op) -> bool:
    """Whether anything but a wait gets a result, which a kernel could then read half written."""
    if not communicates(op) or _is_wait(op):
        return False
    readers = [list(users(result)) for result in op.results]
    return not all(len(found) == 1 and _is_wait(found[0]) for found in readers)


def run_blocking(run: Callable[..., Sequence[Any]], *arguments: Any) -> Sequence[Any]:
    return list(map(internals.wait_for, run(*arguments)))
