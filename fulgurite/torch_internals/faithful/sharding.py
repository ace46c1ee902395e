"""The state that DTensor keeps outside of its tensors."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

from torch._dynamo.guards import install_guard
from torch._dynamo.variables.builder import VariableBuilder
from torch._guards import active_fake_mode
from torch._subclasses.fake_tensor import FakeTensor

from fulgurite.torch_internals.dtensor import is_dtensor
from fulgurite.torch_internals.faithful.patching import Correction, add_guard, around, fake_of


def corrections() -> Iterator[Correction]:
    yield around(VariableBuilder, "wrap_tensor", _guarding_whole_shape)
    if module := sys.modules.get("torch.distributed.tensor._ops._mask_buffer"):
        yield _masks_apart(module.MaskBuffer)
    # Dynamo would change DTensor's handlers only after the graph, whose ops would miss them.
    if module := sys.modules.get("torch.distributed.tensor.parallel.loss"):
        for switch in (module._enable_custom_loss_ops, module._disable_custom_loss_ops):
            yield patch.object(switch, "_torchdynamo_disable", True, create=True)


def _guarding_whole_shape(wrap: Any, builder: Any, x: Any) -> Any:
    """Dynamo guards only the local shape, which is the same for 6 and 7 rows on rank 1 of 2."""
    variable = wrap(builder, x)
    if not is_dtensor(x):
        return variable
    traced = _extents(fake_of(variable))
    fixed = [at for at, size in enumerate(traced) if isinstance(size, int)]
    wanted, count = [traced[at] for at in fixed], len(traced)

    def holds(y: Any) -> bool:
        found = _extents(y) if is_dtensor(y) else ()
        return len(found) == count and [found[at] for at in fixed] == wanted

    def install(guards: Any, guard: Any) -> None:
        add_guard(guards.get_guard_manager(guard), holds, text)

    text = f"{builder.source.name} has the shape {[*x.shape]} and its strides across all ranks"
    install_guard(builder.source.make_guard(install))
    return variable


def _extents(x: Any) -> tuple[Any, ...]:
    return *x.shape, *x.stride()


@contextlib.contextmanager
def _masks_apart(kind: type) -> Iterator[None]:
    """A sharded embedding leaves a mask in its result's placement, for the reduction after it.

    DTensor caches that placement, so eager, Dynamo and capture all have the same one.
    """
    eagers: dict[int, tuple[Any, Any, int]] = {}

    def fill(materialize: Any, buffer: Any, mask: Any) -> None:
        if isinstance(mask, FakeTensor):
            is_eagers = not isinstance(buffer.data, FakeTensor)
            before = (buffer, buffer.data, buffer.refcount) if is_eagers else (buffer, None, 0)
            eagers.setdefault(id(buffer), before)
            if is_eagers or buffer.data.fake_mode is not mask.fake_mode:
                buffer.data, buffer.refcount = None, 0
        materialize(buffer, mask)

    def use(method: Any, buffer: Any, *arguments: Any) -> None:
        """Capture refuses a graph that is given a mask, so Dynamo needs only the shapes."""
        if isinstance(buffer.data, FakeTensor) or active_fake_mode() is None:
            method(buffer, *arguments)

    with (
        around(kind, "materialize_mask", fill),
        around(kind, "apply_mask", use),
        around(kind, "release_mask", use),
    ):
        try:
            yield
        finally:
            for buffer, mask, count in eagers.values():
                buffer.data, buffer.refcount = mask, count
