"""The calls by which Dynamo's bytecode registers backward hooks, at the sites of its graph."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import BackwardHook, RemovableHandle

from fulgurite.torch_internals.hooks import RECORDED_BACKWARDS

# For each argument or result of a module: None, or its shape, dtype, device and `requires_grad`.
Outline = Sequence[tuple[Any, torch.dtype, torch.device, bool] | None]


@torch.compiler.disable
def add_hook(site: Tensor, hook: Callable[..., Any], has_siblings: bool) -> RemovableHandle:
    """Eager gives a hook None after a Function that gives none, or for another result of its op.

    The graph of a compiled backward has more edges than eager's, and sends None along those.
    """
    before = RECORDED_BACKWARDS.count

    def call(grad: Tensor | None) -> Any:
        if grad is not None or has_siblings or RECORDED_BACKWARDS.count == before:
            return hook(grad)
        return None

    handle = RemovableHandle(table := vars(site)["table"])
    table[handle.id] = call
    return handle


@torch.compiler.disable
def add_leaf_hook(leaf: Tensor, method: str, hook: Callable[..., Any]) -> RemovableHandle:
    return getattr(leaf, method)(hook)


@torch.compiler.disable
def retain_grad(x: Tensor, site: Tensor) -> None:
    """The site has only to be in the graph, so that all uses of `x` lead to it."""
    x.retain_grad()


@torch.compiler.disable
def add_module_hooks(module: nn.Module, hooks: Any, pre_hooks: Any, *sides: Any) -> None:
    """Each of the two sides is a site or None, and an outline."""
    inputs, outputs = (_Side(outline, site) for site, outline in sides)
    wiring = _Wiring(module, hooks, pre_hooks)
    wiring.setup_input_hook(inputs)
    wiring.setup_output_hook(outputs)


class _Side(tuple[Any, ...]):
    """Stands for a module's arguments or results."""

    site: Tensor | None

    def __new__(cls, outline: Outline, site: Tensor | None) -> "_Side":
        side = super().__new__(cls, outline)
        side.site = site
        return side


class _Wiring(BackwardHook):
    """PyTorch's own logic, around junctions that the graph has made already."""

    def _apply_on_tensors(self, fn: Any, args: Any) -> Any:
        if args.site is None:
            return args, None
        positions = [at for at, item in enumerate(args) if item is not None]
        node, numbers = vars(args.site)["edges"]
        fn(_Junction(node, numbers, [args[at] for at in positions]))
        return args, positions


class _Junction(NamedTuple):
    """Stands for the node of a junction, which may be a part of a larger one."""

    node: Any
    # For each tensor that requires grad, its position among the node's results.
    numbers: Sequence[int]
    tensors: Sequence[Any]

    def register_hook(self, hook: Callable[..., Any]) -> None:
        node, numbers, tensors = self  # A hook that held its node would never be freed.
        tracked = [at for at, (*_, requires_grad) in enumerate(tensors) if requires_grad]
        places = dict(zip(tracked, numbers, strict=True))

        @torch.compiler.disable
        def before_node(grads: Sequence[Any]) -> tuple[Any, ...] | None:
            given = [grads[places[at]] if at in places else None for at in range(len(tensors))]
            if all(grad is None for grad in given):
                return None
            passed = tuple(
                torch.zeros(shape, dtype=dtype, device=device) if grad is None else grad
                for grad, (shape, dtype, device, _) in zip(given, tensors, strict=True)
            )
            replaced, new = hook(passed, tuple(given)) or passed, list(grads)
            for at, number in places.items():
                if given[at] is not None:
                    new[number] = replaced[at]
                elif replaced[at] is not None and replaced[at] is not passed[at]:
                    _require_zeros(replaced[at])
            return tuple(new)

        node.register_prehook(before_node)


def _require_zeros(gradient: Tensor) -> None:
    """Ahead of a node, autograd takes nothing in the place of a missing gradient."""
    if gradient.any():
        raise RuntimeError(
            "a compiled module's backward hook gives a gradient to an argument or a result that "
            "has none; exclude the module with torch.compiler.disable"
        )
