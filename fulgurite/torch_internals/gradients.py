"""Running autograd's engine on fake tensors, for the types of its results."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch


def nodes_behind(outputs: Iterable[torch.Tensor]) -> Iterator[Any]:
    """Each node of autograd's graph that a backward from the outputs can reach."""
    waiting: list[Any] = [y.grad_fn for y in outputs]
    seen = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += (following for following, _ in node.next_functions)
            yield node


def leaves_behind(outputs: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Those that a backward from the outputs can reach."""
    outputs = list(outputs)
    found = [node.variable for node in nodes_behind(outputs) if hasattr(node, "variable")]
    return list({id(x): x for x in (*found, *(y for y in outputs if y.is_leaf))}.values())


def is_used_up(output: torch.Tensor) -> bool:
    """Whether a backward from it would raise, since an earlier one has freed what it needs."""
    for node in nodes_behind([output]):
        for name in (x for x in dir(node) if x.startswith("_saved_") or x == "saved_tensors"):
            try:
                getattr(node, name)
            except RuntimeError:
                return True
    return False


def lend_attention_a_derivative(outputs: Iterable[torch.Tensor]) -> None:
    """The backward of a fused attention has none, but `autodiff` will write that op out."""
    for node in nodes_behind(outputs):
        if node.name().startswith("ScaledDotProduct") and not node.metadata.get("lent"):
            node.metadata["lent"] = True
            _lend(node)


def _lend(node: Any) -> None:
    operands = node._saved_query, node._saved_key, node._saved_value

    def with_stand_in(grads: Any, cotangents: Any) -> Any:
        history = torch.stack([x.sum() for x in (*operands, cotangents[0])]).sum().exp()
        return tuple(x if x is None else x.detach() * history for x in grads)

    node.register_hook(with_stand_in)


def storage_of(fake: torch.Tensor) -> int:
    """Equal for fakes that share memory, which have no address."""
    return fake.untyped_storage()._cdata
