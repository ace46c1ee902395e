"""The strides that eager gives an op's result, where the op's shape function may misstate them.

Shape functions are dependable for contiguous operands. For others, many answer differently from
the real kernel, and the difference would show in a result's strides and in `as_strided`.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import attrs
import torch

from fulgurite import torch_internals as internals
from fulgurite.capture.probing import run_on_examples
from fulgurite.dialects.torch.aten import Aten, map_arguments
from fulgurite.dialects.torch.fakes import Fakes
from fulgurite.dialects.torch.library import is_costly
from fulgurite.ir import layouts
from fulgurite.ir.literals import literal_key
from fulgurite.ir.op import Effect
from fulgurite.runtime.functions import flatten


class EagerLayouts:
    def __init__(self, fakes: Fakes) -> None:
        self._fakes = fakes
        self._observed: dict[Any, Sequence[Any] | None] = {}

    def corrected(self, operator: Aten, arguments: Sequence[Any], returned: Any) -> Any:
        """What a call on fakes returned, in the layout of the real kernel's results."""
        # Batch norm writes to its statistics, but what it returns is new.
        is_new = len(operator.fresh_results(returned)) == len(flatten(returned))
        plain = operator.effect is Effect.NONE and is_new and not operator.is_view
        is_suspect = any(map(self._is_unusual, flatten(arguments))) or _by_library(
            operator, returned
        )
        if not plain or is_costly(operator) or not is_suspect:
            return returned
        described = map_arguments(self._describe, arguments)
        key = operator, literal_key(described)
        if key not in self._observed:
            self._observed[key] = _observe(operator, described)
        if (observed := self._observed[key]) is None:
            return returned
        results = list(map(self._restride, flatten(returned), observed))
        return type(returned)(results) if isinstance(returned, tuple | list) else results[0]

    def _hints(self, numbers: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(map(self._fakes.hint, numbers))

    def _is_unusual(self, leaf: Any) -> bool:
        if not isinstance(leaf, torch.Tensor):
            return False
        shape = self._hints(leaf.shape)
        return not layouts.same_layout(
            shape, self._hints(leaf.stride()), layouts.dense_strides(shape)
        )

    def _describe(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return self._fakes.hint(leaf)
        return _Example(
            self._hints(leaf.shape), self._hints(leaf.stride()), leaf.dtype, leaf.device
        )

    def _restride(self, fake: Any, strides: Any) -> Any:
        if not isinstance(fake, torch.Tensor) or strides is None:
            return fake
        shape = self._hints(fake.shape)
        if 0 in shape or layouts.same_layout(shape, self._hints(fake.stride()), strides):
            return fake
        type = self._fakes.type(fake)
        order = layouts.order_of(shape, strides, self._fakes.shape_env)
        return self._fakes.tensor(type, layouts.dense_strides(type.shape, order))


def _by_library(operator: Aten, returned: Any) -> bool:
    """On a device, the layouts of these depend on the library that PyTorch chooses."""
    is_chosen = operator.short_name.startswith(("_fft_", "_linalg_svd"))
    return is_chosen and flatten(returned)[0].device.type != "cpu"


@attrs.frozen
class _Example:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def zeros(self) -> torch.Tensor:
        last = max(layouts.last_offset(self.shape, self.strides), 0)
        memory = torch.zeros(last + 1, dtype=self.dtype, device=self.device)
        return memory.as_strided(self.shape, self.strides)


def _observe(operator: Aten, described: Sequence[Any]) -> Sequence[Any] | None:
    """The strides of the real results on zeros. None if zeros are no valid input."""
    with internals.on_real_tensors(), warnings.catch_warnings(action="ignore"):
        arguments = map_arguments(lambda x: x.zeros() if isinstance(x, _Example) else x, described)
        try:
            results = flatten(run_on_examples(operator, arguments))
        except (RuntimeError, IndexError, ValueError):
            return None
    # An empty one, such as `nonzero` gives, tells nothing.
    return [y.stride() if isinstance(y, torch.Tensor) and y.numel() else None for y in results]
