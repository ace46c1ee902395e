"""Decides for each call of a function whether to replay it, record it or just run it."""

import threading
from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fulgurite import torch_internals as internals
from fulgurite.runtime.cuda_graphs import driver
from fulgurite.runtime.cuda_graphs.recording import STATIC_INPUTS, CannotRecord, Edges, Recording
from fulgurite.runtime.functions import Function
from fulgurite.torch_internals.cuda_graphs import has_saved_tensor_hooks

# Recordings of equal calls. A second serves while backward still holds what the first lent.
_MAX_ALIKE = 2
# How many captures a function may ever make for each recording that it may keep.
_CAPTURES_A_RECORDING = 4
_MAX_REMEMBERED = 256

# A process has one capture at a time, and a replay must not come between another and its copies.
_LOCK = threading.RLock()
# Before torch 2.13 all graphs read one seed on the device, so random ops replay on one stream.
_RANDOM_STREAMS: dict[torch.device, Hashable] = {}


class Replayer:
    """Is called in place of `function`."""

    def __init__(
        self,
        function: Function,
        edges: Edges,
        device: torch.device,
        limit: int,
        is_random: bool,
        refusal: str | None,
        unread: Collection[str] = (),
    ) -> None:
        """`unread` are symbols that make no difference to `function`."""
        self._function, self._edges, self._limit = function, edges, limit
        self._device, self._is_random, self._unread = device, is_random, unread
        # Why it never records again.
        self.refusal = refusal
        self.captures = self.replays = 0
        # The calls that ran without a graph, by reason.
        self.plain_calls = Counter[str]()
        self._recordings: dict[Hashable, list[Recording]] = {}
        self._seen: dict[Hashable, None] = {}

    def __call__(self, symbols: Mapping[str, Any], arguments: list[Any]) -> Sequence[Any]:
        if self.refusal is None:
            with _LOCK:
                found = self._unfit(arguments) or self._find(symbols, arguments)
                if isinstance(found, Recording):
                    self.replays += 1
                    results = found(arguments)
                    arguments.clear()  # No sooner, since it frees the recording that lent them.
                    return results
                if found is not None:
                    self.plain_calls[found] += 1
        return self._function(symbols, arguments)

    def _unfit(self, arguments: Sequence[Any]) -> str | None:
        if driver.is_capturing():
            return "another capture was under way"
        if internals.dispatch_modes_active():
            return "a dispatch mode had to see its ops"
        if self._edges.saved and has_saved_tensor_hooks():
            return "hooks had taken over its saved tensors"
        if any(
            arguments[index].untyped_storage() not in STATIC_INPUTS
            for index in self._edges.borrowed[:1]
        ):
            return "its forward was not a replay"
        return None

    def _find(self, symbols: Mapping[str, Any], arguments: Sequence[Any]) -> Recording | str | None:
        """A free recording, or why this call has none. None once the function is refused."""
        stream = driver.current_stream(self._device)
        addresses = tuple(map(_static_address, arguments))
        read = [item for item in symbols.items() if item[0] not in self._unread]
        key = stream, _settings(), repr(read), addresses, *map(_form, arguments)
        alike = self._recordings.get(key, ())
        if free := next((candidate for candidate in alike if candidate.is_free), None):
            return free
        if len(alike) >= _MAX_ALIKE:
            return "backward still held the saved tensors of earlier calls"
        if not alike and not self._has_seen(key):
            return "its sizes, scalars, parameters or stream were new"
        if self._is_random and _RANDOM_STREAMS.setdefault(self._device, stream) != stream:
            return "it draws random numbers, which replays do on another stream"
        if not self._has_room():
            return "it had used up its recordings"
        self.captures += 1
        in_place = {index for index, address in enumerate(addresses) if address is not None}
        try:
            recording = Recording(
                self._function, self._edges, self._device, symbols, arguments, in_place
            )
        except (CannotRecord, torch.OutOfMemoryError) as error:
            self.refusal = str(error).partition("\n")[0]
            self._recordings.clear()
            return None
        self._recordings.setdefault(key, []).append(recording)
        return recording

    def _has_seen(self, key: Hashable) -> bool:
        """Only a call that repeats is recorded, so a value that keeps changing costs no capture."""
        if key in self._seen:
            return True
        self._seen[key] = None
        if len(self._seen) > _MAX_REMEMBERED:
            del self._seen[next(iter(self._seen))]
        return False

    def _has_room(self) -> bool:
        if self.captures >= _CAPTURES_A_RECORDING * self._limit:
            return False
        for key in [key for key, alike in self._recordings.items() if alike[0].is_stale]:
            del self._recordings[key]
        return sum(map(len, self._recordings.values())) < self._limit


def _form(x: Any) -> Hashable:
    """The symbols settle the rest. `repr` tells -0.0 from 0.0, and finds NaN equal to itself."""
    return x.stride() if isinstance(x, Tensor) else repr(x)


def _static_address(x: Any) -> int | None:
    """Where an argument lies, if it is to be read in place."""
    if not isinstance(x, Tensor):
        return None
    storage = x.untyped_storage()
    if storage not in STATIC_INPUTS:
        if not isinstance(x, torch.nn.Parameter):
            return None
        STATIC_INPUTS.add(storage)
    return x.data_ptr()


def _settings() -> Hashable:
    """What libraries choose their kernels by."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    return (
        matmul.fp32_precision,
        matmul.allow_fp16_reduced_precision_reduction,
        matmul.allow_bf16_reduced_precision_reduction,
        cudnn.conv.fp32_precision,  # pyright: ignore[reportAttributeAccessIssue]
        cudnn.enabled,
        cudnn.deterministic,
        torch.are_deterministic_algorithms_enabled(),
    )
