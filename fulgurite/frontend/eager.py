"""Running a Dynamo graph as eager would have run the code that it came from."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint, noop_context_fn

from fulgurite import torch_internals as internals
from fulgurite.runtime.strides import last_offset
from fulgurite.torch_internals import transforms


def _checkpoint(body: fx.GraphModule, *args: Any, **options: Any) -> Any:
    contexts = internals.checkpoint_contexts(body) or noop_context_fn
    return checkpoint(body, *args, use_reentrant=False, context_fn=contexts)


def faithful_to_eager(graph: fx.GraphModule) -> fx.GraphModule:
    """Dynamo's own checkpoint operator would draw a new dropout mask in backward."""
    for module in graph.modules():
        if isinstance(module, fx.GraphModule):
            for node in module.graph.nodes:
                higher_order = isinstance(node.target, internals.HigherOrderOperator)
                if higher_order and node.target.name() == "tag_activation_checkpoint":
                    node.target = _checkpoint
                    module.recompile()
                elif (target := transforms.as_in_eager(node.target)) is not node.target:
                    node.target = target
                    module.recompile()
    return graph


def can_stand_in(graph: fx.GraphModule) -> bool:
    """Whether running the graph is as good as running its code.

    What Dynamo runs in place of a custom Function checks no versions, and has wrong second
    derivatives. An error inside a transform would leave that transform open.
    """
    graphs = (module.graph for module in graph.modules() if isinstance(module, fx.GraphModule))
    targets = (node.target for subgraph in graphs for node in subgraph.nodes)
    names = (getattr(target, "__name__", "") for target in targets)
    return "autograd_function_apply" not in names and not transforms.has_transform(graph)


def writes_to_leaf(tensor: torch.Tensor) -> bool:
    base = internals.view_base(tensor)
    return tensor.requires_grad and (tensor if base is None else base).is_leaf


def any_overlap(inputs: Sequence[Any], written: Collection[int]) -> bool:
    """Whether an input that is written to may share elements with another input."""
    # Two storages can wrap one NumPy array. Their ranges are quicker to get than a tensor's.
    memory = sorted(
        (storage.data_ptr(), storage.nbytes(), index)
        for index, x in enumerate(inputs)
        if isinstance(x, torch.Tensor) and (storage := x.untyped_storage()).data_ptr()
    )
    suspects, end, last = set(), 0, 0
    for start, length, index in memory:
        if start < end:
            suspects.update((index, last))
        if start + length > end:
            end, last = start + length, index
    end = end_of_written = 0
    for start, stop, index in sorted((*_span(inputs[index]), index) for index in suspects):
        if start < stop and start < (end if index in written else end_of_written):
            return True
        end = max(end, stop)
        end_of_written = max(end_of_written, stop if index in written else 0)
    return False


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    length = last_offset(tensor.shape, tensor.stride()) + 1 if tensor.numel() else 0
    return tensor.data_ptr(), tensor.data_ptr() + length * tensor.itemsize


class _NotingErrors(TorchFunctionMode):
    has_seen_one = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except Exception:
            self.has_seen_one = True
            raise


@contextlib.contextmanager
def confirming(error: BaseException | None) -> Iterator[None]:
    """Raise a graph's error at the end, unless the code has caught the error of an op."""
    watcher = _NotingErrors()
    with contextlib.nullcontext() if error is None else watcher:
        yield
    if error is not None and not watcher.has_seen_one:
        raise error
