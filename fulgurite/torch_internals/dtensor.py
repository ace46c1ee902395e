"""What `DTensor` and the results of collectives need beyond the protocol of wrapper subclasses."""

import contextlib
import functools
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from torch._guards import tracing
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily

_OWN_HANDLERS = re.compile(r"torch\.distributed\.tensor\.(_\w+|parallel\.loss)")
_LAYERS = (
    "torch.nn.functional",
    *(f"torch.nn.modules.{name}" for name in ("linear", "normalization", "sparse")),
)


def _member(module: str, name: str) -> Any:
    """Nothing is an instance of a class that nobody has imported."""
    return getattr(sys.modules.get(f"torch.distributed.{module}"), name, ())


def is_dtensor(x: object) -> bool:
    return isinstance(x, _member("tensor", "DTensor"))


def wraps_a_transfer(kind: type | None) -> bool:
    """Whether it is the wrapper that waits for a collective at its first use."""
    return kind is _member("_functional_collectives", "AsyncCollectiveTensor")


def is_in_flight(x: object) -> bool:
    return wraps_a_transfer(type(x))


def arrived(x: Any) -> Any:
    return x.trigger_wait() if is_in_flight(x) else x


def take_as_arrived(fakes: Iterable[Any]) -> None:
    """After its one wait a wrapper hands out its tensor, and no edge would order those reads."""
    for x in filter(is_in_flight, fakes):
        x.completed = True


def holds_a_mask(x: Any) -> bool:
    """A sharded embedding leaves one in its result's placement, for the reduction that follows."""
    return is_dtensor(x) and any(hasattr(placement, "mask_buffer") for placement in x.placements)


def is_one_step_of_dtensor(frame: Any) -> bool:
    """Whether a frame that eager code calls is a hook of DTensor's, or a layer between two such.

    As a graph it would have nothing to fuse, and its cotangent's placement could only be guessed.
    """
    home = str(frame.f_globals.get("__name__"))
    if home.startswith("torch.distributed.tensor."):
        return ".experimental" not in home  # That calls the user's functions.
    return home in _LAYERS and any(map(is_dtensor, frame.f_locals.values()))


def _dispatcher() -> Any:
    return _member("tensor", "DTensor")._op_dispatcher


def dispatch_state() -> tuple[Any, ...]:
    """What `loss_parallel` and `implicit_replication` change. Dynamo guards neither."""
    dispatcher = _dispatcher()
    return dispatcher._allow_implicit_replication, *dispatcher._custom_op_handlers.items()


def refusal(op: Any, x: Any) -> str | None:
    """Why an op on the DTensor does more than call ops on its local tensors."""
    handler = _dispatcher()._custom_op_handlers.get(op)
    if handler and not _OWN_HANDLERS.match(getattr(handler, "__module__", "")):
        return f"{op} on a DTensor has a handler whose state is not guarded"
    is_random = op in _dispatcher()._random_ops
    if is_random and (x.device.type != "cpu" or _member("tensor._random", "_rng_tracker")):
        return f"{op} on a DTensor moves the generator to this rank's offset"
    return None


@contextlib.contextmanager
def propagating_apart_from(mode: object) -> Iterator[None]:
    """To learn the shape of a result, DTensor runs each op on fakes of the whole size as well."""

    def apart(propagate: Any, *arguments: Any) -> Any:
        if _get_current_dispatch_mode() is not mode:
            return propagate(*arguments)
        # It would take Dynamo's fake mode, which does not know our symbols.
        with _pop_mode_temporarily(), tracing(None):
            return propagate(*arguments)

    from fulgurite.torch_internals.faithful.patching import around  # It imports Dynamo.

    patch = functools.partial(around, type(_dispatcher().sharding_propagator), replacement=apart)
    with patch("propagate_op_sharding_non_cached"), patch("_propagate_tensor_meta_non_cached"):
        yield
