"""The cotangents that have come to a graph although its backward was traced for others."""

from collections.abc import Set

from torch import Tensor

from fulgurite import torch_internals as internals
from fulgurite.runtime.subclasses.specs import Extents, Spec
from fulgurite.torch_internals import subclasses

# Each costs a compilation, and a graph whose callers disagree would never settle.
_MAX_CHANGES = 4


class SeenCotangents:
    """It outlives the graph, so that the next trace of that code expects them.

    A position counts only the results with a history, since that trace may have more symbols.
    """

    def __init__(self) -> None:
        self._seen: list[tuple[int, Spec, Spec]] = []
        self._changes = 0
        # The results that got no cotangent, where that made a difference.
        self.unused: Set[int] = frozenset()

    def __len__(self) -> int:
        return self._changes

    def note(self, position: int, result: Spec, cotangent: Tensor) -> None:
        leaves = subclasses.leaves([cotangent])
        is_traceable = all(internals.has_plain_storage(x) and x.is_floating_point() for x in leaves)
        if is_traceable and self._changes < _MAX_CHANGES:
            spec = Spec.of(cotangent, _static)
            if not spec.is_like(self.expected(position, result)):
                self._seen.append((position, result, spec))
                self._changes += 1

    def note_use(self, used: Set[int], unused: Set[int]) -> None:
        if (new := (self.unused - used) | unused) != self.unused and self._changes < _MAX_CHANGES:
            self.unused = new
            self._changes += 1

    def expected(self, position: int, result: Spec) -> Spec | None:
        found = (x for at, y, x in reversed(self._seen) if at == position and y.is_like(result))
        return next(found, None)


def _static(x: Tensor) -> Extents:
    extents = tuple(x.shape), x.stride()
    return lambda symbols: extents
