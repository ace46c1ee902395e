"""The views that autograd knows of, so that those among the results can be taken again outside."""

import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fulgurite import torch_internals as internals
from fulgurite.dialects.torch.aten import map_arguments, operator_of
from fulgurite.dialects.torch.fakes import Fakes
from fulgurite.ir import sizes
from fulgurite.ir.errors import Unsupported
from fulgurite.runtime import ops
from fulgurite.runtime.functions import flatten
from fulgurite.runtime.subclasses.specs import Symbols, View

_DETACH = "aten.detach.default"


class _Step(NamedTuple):
    name: str
    arguments: Sequence[Any]
    # Which of several results.
    item: int | None
    grad_mode: bool


class OuterViews:
    def __init__(self, fakes: Fakes) -> None:
        self._fakes = fakes
        # By the view's id: the view, which keeps that id, its parent, and the step between them.
        self._known: dict[int, tuple[Tensor, Tensor, _Step]] = {}

    def note(self, op: Any, args: Sequence[Any], kwargs: Any, returned: Any) -> None:
        """`as_strided` is left out, since its offset depends on that of the caller's tensor."""
        operator = operator_of(op)
        if operator.short_name == "as_strided":
            return
        parent, *rest = operator.bind(args, kwargs or {})
        arguments = map_arguments(self._fakes.size, rest)
        for item, y in enumerate(flatten([returned])):
            position = None if operator.gives_one_tensor else item
            self._known[id(y)] = (
                y,
                parent,
                _Step(str(op), arguments, position, torch.is_grad_enabled()),
            )

    def base_of(self, y: Tensor, visible: Collection[int]) -> Tensor | None:
        """It looks through `detach`, which shares a version, if that leads to a `visible` id."""
        base = root = internals.view_base(y)
        root = y if root is None else root
        while id(root) in self._known and self._known[id(root)][2].name == _DETACH:
            parent = self._known[id(root)][1]
            root = parent if (further := internals.view_base(parent)) is None else further
            base = root if id(root) in visible else base
        return base

    def of(self, y: Tensor, base: Tensor, position: int, visible: Collection[int]) -> View:
        """`position` is that of the base. `visible` has the ids of the graph's results."""
        view, steps = y, list[_Step]()
        while y is not base:
            # A hook on a result has to see the gradients of its views.
            is_passed = y is not view and view.requires_grad and id(y) in visible
            if id(y) not in self._known or is_passed or internals.has_python_backward(y):
                raise Unsupported(
                    "it has subclasses, and returns a view that cannot be taken again"
                )
            _, y, step = self._known[id(y)]
            steps.insert(0, step)
        return View(position, functools.partial(_take, steps))


def _take(steps: Sequence[_Step], x: Tensor, symbols: Symbols) -> Tensor:
    for name, arguments, item, grad_mode in steps:
        given = map_arguments(lambda size: sizes.evaluate(size, symbols), arguments)
        x = ops.alias(x, name, given, item, grad_mode, None)
    return x
