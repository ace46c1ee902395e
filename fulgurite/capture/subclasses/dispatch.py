"""Lets a subclass turn its ops into plain ones, where the recorder sees those."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from fulgurite import torch_internals as internals
from fulgurite.capture.subclasses.dtensor import DTensorDispatch
from fulgurite.ir.errors import Unsupported
from fulgurite.torch_internals import subclasses

if TYPE_CHECKING:
    from fulgurite.capture.recorder import Recorder


class SeenByAutograd(Unsupported):
    """The gradient of the plain ops may not be that of the subclass's op. Capture starts again."""

    def __init__(self, x: object) -> None:
        super().__init__(f"it uses a {type(x).__name__} where only a plain tensor can be traced")


class SubclassDispatch:
    def __init__(self) -> None:
        # Autograd sees nothing of what `__torch_dispatch__` runs, whatever the grad mode.
        self.is_below_autograd = False
        self._is_handing_over = False
        self._distributed = DTensorDispatch()

    def run(
        self, recorder: "Recorder", op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """The op is called once more, and then declined, so that the subclass's end can be seen."""
        if self._is_handing_over:
            self._is_handing_over = False
            return NotImplemented
        if internals.in_transform():
            raise Unsupported("it uses a subclass of Tensor inside a transform")
        given = [x for x in internals.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if recorder.grad_mode and op.namespace != "prim" and any(x.requires_grad for x in given):
            raise SeenByAutograd(next(x for x in given if subclasses.has_subclass([type(x)])))
        distributed = self._distributed.around(recorder, op, given)
        was_below = self.is_below_autograd
        self.is_below_autograd = self._is_handing_over = True
        try:
            with (
                recorder,
                distributed,
                subclasses.without_overrides(),
                internals.enable_python_dispatcher(),
            ):
                return op(*args, **kwargs)
        finally:
            self.is_below_autograd, self._is_handing_over = was_below, False
