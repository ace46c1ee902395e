"""One CUDA graph, and the way into and out of its fixed memory.

Arguments that stay where they are, such as parameters, are read in place, and others are copied
in. Whatever the user can see is copied out. What only backward sees is lent, and the graph is not
replayed until all of it has been let go.
"""

import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from fulgurite import torch_internals as internals
from fulgurite.runtime.cuda_graphs import driver
from fulgurite.runtime.cuda_graphs.views import View, empty_as, is_dense, span
from fulgurite.runtime.cuda_graphs.warm_up import warm_up
from fulgurite.runtime.functions import Function
from fulgurite.runtime.generators import GeneratorStates

# Storages that are read in place: those of parameters, and those that recordings lend.
STATIC_INPUTS = weakref.WeakSet[UntypedStorage]()
# Makes one returned value from the arguments of a call and the copies of its results.
Maker = Callable[[Sequence[Any], Sequence[Tensor]], Any]


class CannotRecord(Exception):
    """Its message says why."""


class Edges(NamedTuple):
    """The memory that crosses the edges of a function."""

    # For each position of a returned value that may view an argument, that argument's position.
    viewed: dict[int, int]
    # The positions of the returned values that view a constant, which no launch writes.
    constant: set[int]
    # The positions of the returned values that only backward functions get.
    saved: set[int]
    # The positions of the arguments that a replay of forward lends to this function.
    borrowed: list[int]


class Recording:
    def __init__(
        self,
        function: Function,
        edges: Edges,
        device: torch.device,
        symbols: Mapping[str, Any],
        arguments: Sequence[Any],
        in_place: Collection[int],
    ) -> None:
        self._in_place: list[tuple[weakref.ref[UntypedStorage], int]] = []
        # For each argument that is copied in: its position, whether it is dense, and its buffer.
        self._copied: list[tuple[int, bool, Tensor]] = []
        self._copied_out: list[Tensor] = []
        # Each storage that is lent, and how many of our own tensors are on it.
        self._lent: list[tuple[UntypedStorage, int]] = []
        # Buffers made in inference mode could not be written outside it.
        with torch.inference_mode(False), torch.no_grad():
            fixed = [self._fixed(index, x, index in in_place) for index, x in enumerate(arguments)]
            self._copy_in(arguments)
            with GeneratorStates([device]).revisited():
                if reason := warm_up(lambda: function(symbols, list(fixed)), device):
                    raise CannotRecord(reason)
            try:
                self._replay, made = driver.capture(device, lambda: function(symbols, list(fixed)))
            except RuntimeError as error:
                # The same call has just succeeded, so it is the capture that is at fault.
                cause = str(error.__context__ or error).partition("\n")[0]
                raise CannotRecord(f"the capture failed: {cause}") from error
            self._plan_returns(made, fixed, edges)

    @property
    def is_free(self) -> bool:
        return all(internals.holders(lent) == (lent[1], 0) for lent in self._lent)

    @property
    def is_stale(self) -> bool:
        """Whether memory that it reads in place has been freed or moved."""
        found = ((reference(), address) for reference, address in self._in_place)
        return any(storage is None or storage.data_ptr() != address for storage, address in found)

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        """The caller has checked that it is free, and that what it reads in place is there."""
        self._copy_in(arguments)
        self._replay()
        copies = list(map(_empty_result, self._copied_out))
        with torch.inference_mode() if self._has_inference_results else nullcontext():
            internals.copy_each(copies, self._copied_out)
        distinct = [make(arguments, copies) for make in self._makers]
        return [distinct[index] for index in self._order]

    def _fixed(self, index: int, x: Any, in_place: bool) -> Any:
        if not isinstance(x, Tensor):
            return x
        if in_place:
            storage = x.untyped_storage()
            self._in_place.append((weakref.ref(storage), storage.data_ptr()))
            return x
        dense = is_dense(x)
        buffer = empty_as(x if dense else span(x))
        self._copied.append((index, dense, buffer))
        return buffer.as_strided(x.shape, x.stride()).detach()

    def _copy_in(self, arguments: Sequence[Any]) -> None:
        sources = [
            arguments[index] if dense else span(arguments[index])
            for index, dense, _ in self._copied
        ]
        internals.copy_each([buffer for _, _, buffer in self._copied], sources)

    def _plan_returns(self, made: Sequence[Any], fixed: Sequence[Any], edges: Edges) -> None:
        makers: dict[int, Maker] = {}
        by_storage: dict[UntypedStorage, dict[int, Tensor]] = {}
        seen_by_user: set[UntypedStorage] = set()
        for index, y in enumerate(made):
            source = edges.viewed.get(index)
            if not isinstance(y, Tensor) or (index in edges.constant and index in edges.saved):
                makers[id(y)] = _lend(y) if isinstance(y, Tensor) else _constant(y)
            elif source is not None and internals.shares_storage(y, fixed[source]):
                makers[id(y)] = _view_of_argument(y, fixed[source], source)
            else:
                by_storage.setdefault(y.untyped_storage(), {})[id(y)] = y
                if index not in edges.saved:
                    seen_by_user.add(y.untyped_storage())
        for storage, tensors in by_storage.items():
            if storage in seen_by_user:
                makers |= self._copy_out(storage, tensors)
            else:
                makers |= {key: _lend(y) for key, y in tensors.items()}
                self._lent.append((storage, len(tensors)))
                STATIC_INPUTS.add(storage)
        # A tensor that is returned twice stays one tensor, which autograd then knows not to steal.
        places = {key: index for index, key in enumerate(makers)}
        self._makers, self._order = list(makers.values()), [places[id(y)] for y in made]
        self._has_inference_results = any(y.is_inference() for y in self._copied_out)

    def _copy_out(self, storage: UntypedStorage, tensors: dict[int, Tensor]) -> dict[int, Maker]:
        """Tensors that share a storage get one copy of it, and go on sharing."""
        index, (first, *others) = len(self._copied_out), tensors.values()
        if not others and is_dense(first) and first.storage_offset() == 0:
            self._copied_out.append(first)
            return {id(first): lambda arguments, copies: copies[index]}
        self._copied_out.append(first.as_strided((storage.nbytes() // first.itemsize,), (1,), 0))
        return {key: _view_of_copy(y, self._copied_out[index], index) for key, y in tensors.items()}


def _empty_result(y: Tensor) -> Tensor:
    if y.is_inference():
        with torch.inference_mode():
            return empty_as(y)
    return empty_as(y)


def _constant(value: Any) -> Maker:
    return lambda arguments, copies: value


def _lend(y: Tensor) -> Maker:
    own = y.detach()  # Unlike a view, it does not keep a second tensor on the storage alive.
    return lambda arguments, copies: own.detach()


def _view_of_argument(y: Tensor, fixed: Tensor, index: int) -> Maker:
    if y is fixed:
        return lambda arguments, copies: arguments[index]
    view = View.of(y, fixed)
    return lambda arguments, copies: view.on(arguments[index])


def _view_of_copy(y: Tensor, whole: Tensor, index: int) -> Maker:
    view = View.of(y, whole)
    return lambda arguments, copies: view.on(copies[index]).detach()
