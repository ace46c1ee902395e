"""The ops that capture never emits, so that a rule for one of them would never apply."""

import contextlib
import itertools
import logging
import warnings
from collections.abc import Collection, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from xdsl.dialects.builtin import ModuleOp

from fulgurite import torch_internals as internals
from fulgurite.capture.calls import RENAMED
from fulgurite.capture.functionalize.out_of_place import out_of_place_variant
from fulgurite.dialects.torch.aten import Aten, aten, operator_of, operators_for
from fulgurite.ir.builder import Builder
from fulgurite.ir.errors import Location, PassFailed
from fulgurite.ir.op import REQUIRED
from fulgurite.ir.operator import Operator
from fulgurite.ir.origins import location_in
from fulgurite.torch_internals import dispatcher

_KEPT_WHOLE = ("linear", "one_hot")
# The modules in which capture could not keep a `linear` whole, with the line of the first.
_EXPANDED_LINEAR: WeakKeyDictionary[ModuleOp, Location | None] = WeakKeyDictionary()


def note_expanded_linear(builder: Builder) -> None:
    place = builder.provenance.location
    _EXPANDED_LINEAR.setdefault(builder.module, location_in(place))


def copy_note(module: ModuleOp, clone: ModuleOp) -> None:
    if module in _EXPANDED_LINEAR:
        _EXPANDED_LINEAR[clone] = _EXPANDED_LINEAR[module]


def require_whole(module: ModuleOp, operators: Collection[Operator]) -> None:
    """For a rule that changes values, and so must not miss an op."""
    if module in _EXPANDED_LINEAR and aten("linear") in operators:
        raise PassFailed(
            "a rule for linear would miss this call, which is recorded as other ops under "
            "a selective checkpoint or a transform, or for a weight that is no matrix; "
            'match aten("addmm") and aten("mm") instead',
            _EXPANDED_LINEAR[module],
        )


def captured_operators(decorator: str, given: Sequence[Operator | str]) -> list[Operator]:
    """The operators that a decorator is to match. Raises for one that no program can hold."""
    operators = operators_for(decorator, given)
    for operator in operators:
        if isinstance(operator, Aten) and (others := _recorded_instead(operator)) is not None:
            names = ", ".join(f'aten("{other.short_name}")' for other in others)
            hint = f"match {names} instead" if names else "match those instead"
            raise ValueError(
                f"this {decorator} would never apply, since capture records {operator.short_name} "
                f"as other ops; {hint}, as print(program) shows them"
            )
    return operators


def _recorded_instead(operator: Aten) -> Sequence[Aten] | None:
    """None for an op that is recorded as it is. Otherwise those of its parts that we can find."""
    if operator.short_name in RENAMED:
        return [aten(RENAMED[operator.short_name])]
    if operator.written and (variant := out_of_place_variant(operator)):
        instead = _recorded_instead(variant)
        return [variant] if instead is None else instead
    with internals.with_eagers_kernels():
        if operator.short_name in _KEPT_WHOLE or not dispatcher.is_composite(operator.overload):
            return None
        parts = _parts_of(operator)
    if operator in parts:
        return None
    return [part for part in parts if not part.is_view and part.short_name not in RENAMED] or parts


class _Log(internals.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[Aten] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace != "prim":
            self.seen.append(operator_of(func))
        return func(*args, **(kwargs or {}))


def _parts_of(operator: Aten) -> list[Aten]:
    """What it calls on made-up arguments without data. That may depend on their rank."""
    kinds = [str(argument.type) for argument in internals.schema(operator.overload).arguments]
    log, level = _Log(), logging.root.manager.disable
    logging.disable(logging.ERROR)  # A fake tensor logs each error that it raises.
    try:
        for rank, length in itertools.product((2, 3, 4, 1), (1, 2)):
            # Shape functions refuse made-up arguments with errors of every kind.
            with (
                contextlib.suppress(Exception),
                warnings.catch_warnings(action="ignore"),
                internals.FakeTensorMode(),
                internals.enable_python_dispatcher(),
            ):
                arguments = [
                    _example(kind, rank, length) if default is REQUIRED else default
                    for kind, (_, default, _) in zip(kinds, operator.parameters, strict=True)
                ]
                with log:
                    operator.dispatch(*arguments)
    finally:
        logging.disable(level)
    return list(dict.fromkeys(out_of_place_variant(x) or x if x.written else x for x in log.seen))


def _example(kind: str, rank: int, length: int) -> Any:
    if kind not in ("Tensor", "List[Tensor]"):
        return {"number": 1, "int": 1, "float": 0.5, "bool": True, "List[int]": [length]}.get(kind)
    tensor = torch.empty([2] * rank, device="cpu", requires_grad=True)
    return tensor if kind == "Tensor" else [tensor, tensor]
