"""The parameters of a pattern, and made-up arguments on which it can be traced."""

import inspect
import itertools
import types
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from fulgurite.ir import sizes
from fulgurite.ir.types import TensorType, tensor_type
from fulgurite.ir.value import Value

_KINDS = (torch.Tensor, float, int, bool, types.NoneType)
_RANKS, _SIZE = (2, 3, 4, 1), 8


class Wildcard(NamedTuple):
    name: str
    # What it may stand for. Made-up arguments are of the first.
    kinds: tuple[type, ...]

    def accepts(self, given: Any) -> bool:
        kind = kind_of(given)
        return kind in self.kinds or (kind is int and float in self.kinds)


def kind_of(given: Any) -> type:
    if isinstance(given, Value):
        return torch.Tensor if given.is_tensor else float if given.dtype.is_floating_point else int
    if isinstance(given, torch.Tensor):
        return torch.Tensor
    return int if sizes.is_symbolic(given) else type(given)


def wildcards_of(function: Callable[..., Any], example: Sequence[Any] | None) -> list[Wildcard]:
    """A parameter is a tensor, unless its annotation, its default or the example says otherwise."""
    name, parameters = function.__name__, inspect.signature(function).parameters.values()
    if any(p.kind not in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters):
        raise TypeError(f"the pattern {name} may have only positional parameters")
    if example is not None and len(example) != len(parameters):
        raise TypeError(f"the example needs one argument for each parameter of {name}")
    hints, found = typing.get_type_hints(function), []
    for index, parameter in enumerate(parameters):
        if (hint := hints.get(parameter.name)) is not None:
            is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
            kinds = typing.get_args(hint) if is_union else (hint,)
        else:
            given = parameter.default if example is None else example[index]
            kinds = (torch.Tensor if given is parameter.empty else kind_of(given),)
            kinds = (torch.Tensor, *kinds) if given is None else kinds
        if unknown := [kind for kind in kinds if kind not in _KINDS]:
            raise TypeError(
                f"'{parameter.name}' of the pattern {name} is a {unknown[0]}; "
                "it can be a torch.Tensor, float, int or bool, or None"
            )
        found.append(Wildcard(parameter.name, tuple(sorted(kinds, key=_KINDS.index))))
    return found


def _made_up_number(kind: type, position: int) -> Any:
    """A float is one that the pattern is unlikely to hold as a constant."""
    return {float: 0.2731 + position / 257, int: 1, bool: False}.get(kind)


def from_example(example: Sequence[Any], device: torch.device) -> list[Any]:
    def described(position: int, given: Any) -> Any:
        if isinstance(given, torch.Tensor):
            return tensor_type(given.shape, given.dtype, device)
        return _made_up_number(float, position) if type(given) is float else given

    return list(itertools.starmap(described, enumerate(example)))


def guesses(
    wildcards: Sequence[Wildcard], dtype: torch.dtype, device: torch.device, *, one_other: bool
) -> Iterator[Iterator[list[Any]]]:
    """For each rank, arguments to try until some fit, with types in place of tensors.

    The first tensors have that rank, and the others are vectors, as weights and biases are.
    With `one_other`, one of them is an index or a mask.
    """

    def of_rank(rank: int, kinds: Sequence[type]) -> Iterator[list[Any]]:
        tensors = [index for index, kind in enumerate(kinds) if kind is torch.Tensor]
        others = [{index: other} for index in tensors for other in (torch.int64, torch.bool)]
        counts = range(len(tensors), 0, -1) if rank > 1 else [0]
        for dtypes, count in itertools.product(others if one_other else [{}], counts):
            arguments: list[Any | TensorType] = list(map(_made_up_number, kinds, itertools.count()))
            for order, index in enumerate(tensors):
                shape = [_SIZE] * (rank if order < count else 1)
                arguments[index] = tensor_type(shape, dtypes.get(index, dtype), device)
            yield arguments

    first, last = (tuple(wildcard.kinds[end] for wildcard in wildcards) for end in (0, -1))
    return itertools.starmap(of_rank, itertools.product(_RANKS, dict.fromkeys((first, last))))
