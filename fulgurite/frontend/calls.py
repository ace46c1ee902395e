"""The outline of a call: enough to trace it again, with none of its tensors."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from fulgurite import torch_internals as internals
from fulgurite.torch_internals import inspection
from fulgurite.torch_internals.modes import attention_kernels, set_attention_kernels

_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device)
_PLAIN = (Tensor, nn.Parameter)
_DEVICES = ("cpu", "cuda")


def is_namedtuple(x: object) -> bool:
    """Also what `torch.max` and the like return."""
    return isinstance(x, tuple) and hasattr(type(x), "__match_args__")


def map_leaves(convert: Callable[[Any], Any], x: Any, around: tuple[int, ...] = ()) -> Any:
    """A copy of nested tuples, lists and dicts. One that holds itself is a leaf the second time."""
    kind, inside = type(x), (*around, id(x))
    if id(x) in around:
        return convert(x)
    if kind in (dict, OrderedDict):
        return kind((key, map_leaves(convert, item, inside)) for key, item in x.items())
    if kind in (tuple, list, torch.Size):
        return kind(map_leaves(convert, item, inside) for item in x)
    if isinstance(x, tuple) and hasattr(kind, "_make"):
        return tuple.__new__(kind, [map_leaves(convert, item, inside) for item in x])
    return convert(x)


def present_settings() -> dict[str, Any]:
    """What a trace depends on besides its arguments. Saved files hold these names and values."""
    casts = filter(torch.is_autocast_enabled, _DEVICES)
    return {
        "grad mode": torch.is_grad_enabled(),
        "autocast": {device: str(torch.get_autocast_dtype(device)) for device in casts},
        "default dtype": str(torch.get_default_dtype()),
        "default device": inspection.default_device(),
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
    }


@attrs.frozen
class Other:
    """Stands for an argument that is neither a plain tensor nor a constant."""

    class_name: str


@attrs.frozen(eq=False)
class Sketch:
    """Stands for a tensor. Dynamo also gives symbols to its offset and to the sizes of its base."""

    # Its shape, strides and offset.
    layout: tuple[Sequence[int], Sequence[int], int]
    base: "Sketch | None"
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    is_leaf: bool
    is_parameter: bool
    is_inference: bool
    marks: Mapping[str, Any]

    @staticmethod
    def of(x: Tensor) -> "Sketch":
        base = internals.view_base(x)
        is_alike = type(base) in _PLAIN and base.dtype == x.dtype  # pyright: ignore
        return Sketch(
            (x.shape, x.stride(), int(x.storage_offset())),
            Sketch.of(base) if is_alike and base.requires_grad != x.is_leaf else None,  # pyright: ignore
            *(x.dtype, x.device, x.requires_grad, x.is_leaf),
            *(isinstance(x, nn.Parameter), x.is_inference(), inspection.marks_of(x)),
        )

    def empty(self) -> Tensor:
        """A tensor that Dynamo takes as it took the real one."""
        with torch.inference_mode(self.is_inference), torch.enable_grad():
            if self.base is not None:
                x = self.base.empty().as_strided(*self.layout)
            else:
                shape, strides, offset = self.layout
                reach = sum(max(n - 1, 0) * step for n, step in zip(shape, strides, strict=True))
                memory = torch.empty(offset + reach + 1, dtype=self.dtype, device=self.device)
                x = memory.as_strided(*self.layout).detach()
            if self.is_parameter:
                x = nn.Parameter(x, self.requires_grad)
            elif self.requires_grad and not x.requires_grad:
                x = x.requires_grad_() if self.is_leaf else _Computed.apply(x.requires_grad_())
        vars(x).update(self.marks)
        return x  # pyright: ignore[reportReturnType]


class _Computed(torch.autograd.Function):
    """Gives a history, and unlike `clone` keeps any layout."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.detach()


@attrs.frozen
class Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    settings: dict[str, Any]
    is_inference: bool
    attention: tuple[Any, Any]

    @staticmethod
    def of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Call":
        sketches: dict[int, Sketch] = {}

        def outline(x: Any) -> Any:
            if type(x) in _PLAIN and internals.has_plain_storage(x):
                return sketches.setdefault(id(x), Sketch.of(x))
            return x if type(x) in _CONSTANTS else Other(type(x).__name__)

        with inspection.unseen_by_function_modes():
            args, kwargs = map_leaves(outline, (tuple(args), dict(kwargs)))
        modes = present_settings(), torch.is_inference_mode_enabled(), attention_kernels()
        return Call(tuple(args), dict(kwargs), *modes)

    @contextlib.contextmanager
    def modes(self) -> Iterator[None]:
        """Its grad mode, autocast and `sdpa_kernel`, which end with the `with` around a call."""
        casts = self.settings["autocast"]
        with internals.modes_restored(), torch.inference_mode(self.is_inference):
            torch.set_grad_enabled(self.settings["grad mode"])
            set_attention_kernels(*self.attention)
            for device in _DEVICES:
                torch.set_autocast_enabled(device, device in casts)
            for device, dtype in casts.items():
                torch.set_autocast_dtype(device, getattr(torch, dtype.removeprefix("torch.")))
            yield
