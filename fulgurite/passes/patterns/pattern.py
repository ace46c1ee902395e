"""A PyTorch function whose ops are to be found in programs."""

import copy
import functools
import logging
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import torch
from torch.overrides import TorchFunctionMode
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from fulgurite import torch_internals as internals
from fulgurite.capture.emitting import Trace, trace
from fulgurite.ir.errors import PassFailed
from fulgurite.ir.op import producer
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Value, is_tensor
from fulgurite.passes.patterns.aligning import upstream
from fulgurite.passes.patterns.proving import only_reshapes
from fulgurite.passes.patterns.skeletons import Skeleton
from fulgurite.passes.patterns.wildcards import from_example, guesses, wildcards_of


class Refusal(NamedTuple):
    """A pattern does not take some arguments."""

    error: BaseException
    # The positions of those that can be the cause.
    read: tuple[int, ...]


class Pattern:
    def __init__(self, function: Callable[..., Any], example: Sequence[Any] | None) -> None:
        self.name, self.wildcards = function.__name__, wildcards_of(function, example)
        self._function, self._example = function, example
        self._skeletons: dict[Hashable, list[Skeleton]] = {}

    def under(self, autocast: torch.autocast) -> Self:
        """Its skeletons are the same, since casts are glue."""
        other = copy.copy(self)
        other._function = autocast(self._function)
        return other

    def trace(self, arguments: Sequence[Any], module: ModuleOp) -> Trace | Refusal:
        reads = _Reads()
        try:
            with _quietly():
                return trace(functools.partial(reads.call, self._function), arguments, {}, module)
        except Exception as error:  # noqa: BLE001  Shape functions raise classes of every kind.
            cause = error.__cause__ if isinstance(error, PassFailed) else None
            unread = set(reads.unread.values())
            return Refusal(cause or error, tuple(sorted({*range(len(arguments))} - unread)))

    def skeletons(
        self, floats: Iterable[tuple[torch.dtype, torch.device]], devices: Iterable[torch.device]
    ) -> list[Skeleton]:
        """Which op PyTorch chooses, as for attention, may depend on the dtype and the device."""
        kinds = dict.fromkeys((*floats, *((torch.float32, device) for device in devices)))
        found: dict[Hashable, Skeleton] = {}
        errors: list[BaseException] = []
        for kind in kinds:
            if not self._skeletons.get(kind):
                self._skeletons[kind] = self._find_skeletons(*kind, errors)
            found |= {skeleton.key: skeleton for skeleton in self._skeletons[kind]}
        if errors and not found:
            error, hint = errors[0], "" if self._example else "; try giving it an example="
            reason = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            raise PassFailed(f"cannot trace the pattern {self.name}{hint}\n  {reason}") from error
        return list(found.values())

    def _find_skeletons(
        self, dtype: torch.dtype, device: torch.device, errors: list[BaseException]
    ) -> list[Skeleton]:
        def first_that_fits(attempts: Iterable[Sequence[Any]]) -> Iterator[Skeleton]:
            for attempt in attempts:
                if isinstance(made := self._skeleton(attempt), Skeleton):
                    yield made
                    return
                errors.append(made)

        found = [*first_that_fits([from_example(self._example, device)] if self._example else [])]
        for one_other in (False, True):
            if not (one_other and (found or self._example)):
                for attempts in guesses(self.wildcards, dtype, device, one_other=one_other):
                    found += first_that_fits(attempts)
        return found

    def _skeleton(self, described: Sequence[Any]) -> Skeleton | BaseException:
        block = Block(arg_types=[x for x in described if isinstance(x, TensorType)])
        if isinstance(traced := self.trace(with_values(described, block), ModuleOp([])), Refusal):
            return traced.error
        skeleton = Skeleton(traced, with_values(described, traced.block))
        if not skeleton.results or not all(map(is_tensor, skeleton.results)):
            return ValueError("it has to return a tensor, or a tuple of them")
        if not all(producer(upstream(y, only_reshapes)[-1]) for y in skeleton.results):
            return ValueError("a result is an argument, or only a copy or reshape of one")
        for wildcard, parameter in zip(self.wildcards, skeleton.parameters, strict=True):
            if not skeleton.shows(parameter):
                return ValueError(
                    f"no op takes '{wildcard.name}' as it is, so none tells its value"
                )
        return skeleton


def with_values(described: Sequence[Any], block: Block) -> list[Any]:
    """The block's arguments, in place of the types among `described`."""
    values = map(Value, block.args)
    return [next(values) if isinstance(x, TensorType) else x for x in described]


class _Reads(TorchFunctionMode):
    """Notes the tensors of which a function has not asked so much as the shape."""

    def __init__(self) -> None:
        super().__init__()
        self.unread: dict[int, int] = {}

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self.unread = {id(x): at for at, x in enumerate(arguments) if isinstance(x, torch.Tensor)}
        with self:
            return function(*arguments)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for leaf in internals.tree_leaves((args, kwargs)):
            self.unread.pop(id(leaf), None)
        return func(*args, **(kwargs or {}))


@contextmanager
def _quietly() -> Iterator[None]:
    """A fake tensor logs each error that it raises."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
