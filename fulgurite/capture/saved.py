"""The fake tensors that autograd saves while a graph is recorded."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fulgurite import torch_internals as internals
from fulgurite.capture.recorder import Recorder
from fulgurite.ir.errors import Unsupported
from fulgurite.torch_internals.transforms import is_wrapper


class SavedTensors:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._saved: list[tuple[torch.Tensor, tuple[int, int]]] = []
        # Those that a backward inside the graph has used up. They may then be overwritten.
        self._freed: set[int] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with internals.watching_saved_tensors(self.note, self._unpack):
            yield
        for index in range(len(self._saved)):
            if index not in self._freed:
                self._unchanged(index)

    def note(self, tensor: torch.Tensor) -> int:
        self._saved.append((tensor, self._version(tensor)))
        return len(self._saved) - 1

    def forget(self) -> None:
        """No backward can follow."""
        self._saved.clear()

    def tensors(self) -> list[torch.Tensor]:
        return [tensor for tensor, _ in self._saved]

    def _unpack(self, index: int) -> torch.Tensor:
        if not internals.backward_keeps_graph():
            self._freed.add(index)
        return self._unchanged(index)

    def _unchanged(self, index: int) -> torch.Tensor:
        tensor, version = self._saved[index]
        if self._version(tensor) != version:
            raise Unsupported("it overwrites a tensor that backward needs")
        return tensor

    def _version(self, tensor: torch.Tensor) -> tuple[int, int]:
        if is_wrapper(tensor):  # Dynamo has run a transform's backward, with its checks.
            return 0, 0
        # The views that `linear` takes of its operands are not recorded.
        base = None if tensor in self._recorder.slots else internals.view_base(tensor)
        memory = self._recorder.memory(tensor if base is None else base)
        return internals.version_of(tensor), memory.hidden_writes if memory else 0
