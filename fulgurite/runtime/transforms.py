"""Calls a pure function under any nesting of autograd, dual tensors and `vmap`.

Each level is taken off the arguments in turn, and put into the function instead: by its `vmap`,
its `jvp`, or its split into a forward and a pullback. On plain tensors, compiled code runs.
"""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fulgurite import torch_internals as internals
from fulgurite.torch_internals import levels
from fulgurite.torch_internals.modes import outside_of_transforms
from fulgurite.torch_internals.transforms import is_forward_grad_enabled, is_wrapper

Symbols = Mapping[str, Any]
Positions = tuple[int, ...]


class Transformed(NamedTuple):
    function: "Transformable"
    # For `vmap` the results that are batched, and for `jvp` those that get a tangent.
    results: Positions
    # The value of a symbol that `vmap` has added.
    symbols: Symbols = MappingProxyType({})


class Split(NamedTuple):
    """A function, prepared for its gradients by the arguments `wrt`."""

    wrt: Positions
    # It also returns what its pullbacks read, after the first `result_count` results.
    forward: "Transformable"
    result_count: int
    # The results of `forward` that have a gradient.
    varying: Positions
    # What pullbacks read, among the arguments and then the results of `forward`.
    residuals: Positions
    # Whether those are simply all the arguments.
    recomputes: bool
    # Whether the pullbacks can be differentiated in turn.
    create_graph: bool
    # The results on which the caller may put hooks.
    visible: Positions


class Pushforward(NamedTuple):
    # Gives the tangents of `results`. It `reads` among arguments, their tangents, and results.
    function: "Transformable"
    reads: Positions
    results: Positions


class Pullback(NamedTuple):
    # Takes the residuals `reads` and the cotangents, and gives a gradient for each of `inputs`.
    function: "Transformable"
    reads: Positions
    inputs: Positions


class Transformable(Protocol):
    """A method that cannot derive what it is asked for returns the reason."""

    # The arguments that may have a gradient or a tangent.
    differentiable: Positions
    is_pullback: bool

    def run(self, symbols: Symbols, arguments: Sequence[Any]) -> list[Any]:
        """Compiled, on plain tensors and without a history."""
        ...

    def interpret(self, symbols: Symbols, arguments: Sequence[Any], reason: str) -> list[Any]:
        """Op by op, so that PyTorch's own rules apply."""
        ...

    def vmap(
        self, symbols: Symbols, dims: tuple[int | None, ...], size: int, randomness: Any
    ) -> Transformed | str: ...

    def jvp(self, symbols: Symbols, wrt: Positions) -> Transformed | str: ...

    def pushforward(self, symbols: Symbols, wrt: Positions) -> Pushforward | str:
        """The part of `jvp` that can run after the function."""
        ...

    def split(
        self, symbols: Symbols, wrt: Positions, *, saves: bool = True, create_graph: bool = True
    ) -> Split | str:
        """Unless it `saves`, pullbacks compute what they need anew from the arguments."""
        ...

    def pullback(
        self, symbols: Symbols, split: Split, given: Positions, wanted: Positions
    ) -> Pullback | str:
        """Of the `forward` of a split, for cotangents of the results `given`."""
        ...


def call(function: Transformable, symbols: Symbols, arguments: Sequence[Any]) -> list[Any]:
    if internals.dispatch_modes_active():
        return function.interpret(symbols, arguments, "a dispatch mode has to see its ops")
    arguments = _each(levels.without_ended_levels, arguments)
    level = levels.innermost([x for x in arguments if isinstance(x, Tensor)])
    if level is None:
        return function.interpret(symbols, arguments, "it runs under functionalize")
    if isinstance(level, levels.Batch):
        return _batched(level, function, symbols, arguments)
    arguments = _each(level.lifted, arguments)
    wrt = requiring_grad(function, arguments) if torch.is_grad_enabled() else ()
    if not wrt:
        return _with_tangents(level, function, symbols, arguments)
    # `torch.func` always asks for the history of a gradient, and seldom uses it.
    split = function.split(symbols, wrt, saves=level is levels.PLAIN or not function.is_pullback)
    if isinstance(split, str):
        return function.interpret(symbols, arguments, split)
    if not split.varying:
        return _with_tangents(level, function, symbols, arguments)
    duals = _tangents(arguments, function.differentiable)
    pushed = split.forward.pushforward(symbols, tuple(duals)) if duals else None
    if isinstance(pushed, str):
        return function.interpret(symbols, arguments, pushed)
    read = {at - len(arguments) for at in split.residuals}
    hooked = set(split.visible).intersection(split.varying)
    if pushed:
        read.update(at - len(arguments) - len(duals) for at in pushed.reads)
        if (hooked & read).difference(pushed.results):
            return function.interpret(symbols, arguments, "it saves a result that has no tangent")
    results = _with_tangents(level, split.forward, symbols, _primals(arguments, duals))
    results = attach(level, split, symbols, arguments, results, pushed)
    # A node calls the hooks of all its outputs, with None for those that got no gradient.
    for index in hooked - read if len(split.varying) > 1 else ():
        y = results[index]
        results[index] = level.apply(_OwnNode, [level.without_history(y)], y)
    return results[: split.result_count]


def requiring_grad(function: Transformable, arguments: Sequence[Any]) -> Positions:
    given = ((index, arguments[index]) for index in function.differentiable)
    return tuple(index for index, x in given if x is not None and x.requires_grad)


def _each(convert: Callable[[Tensor], Any], values: Sequence[Any]) -> list[Any]:
    return [convert(x) if isinstance(x, Tensor) else x for x in values]


def _batched(
    level: levels.Batch, function: Transformable, symbols: Symbols, arguments: Sequence[Any]
) -> list[Any]:
    pairs = [level.unwrap(x) if isinstance(x, Tensor) else (x, None) for x in arguments]
    mapped = function.vmap(symbols, tuple(dim for _, dim in pairs), level.size, level.randomness)
    if isinstance(mapped, str):
        return function.interpret(symbols, arguments, mapped)
    with level.left():
        results = call(mapped.function, {**symbols, **mapped.symbols}, [x for x, _ in pairs])
    for index in mapped.results:
        results[index] = level.wrap(results[index])
    return results


def _tangents(values: Sequence[Any] | Mapping[int, Any], positions: Positions) -> dict[int, Any]:
    """The primal and the tangent of each dual tensor."""
    if not (levels.has_dual_level() and is_forward_grad_enabled()):
        return {}
    given = (index for index in positions if values[index] is not None)
    unpacked = {index: forward_ad.unpack_dual(values[index]) for index in given}
    return {index: dual for index, dual in unpacked.items() if dual.tangent is not None}


def _primals(values: Sequence[Any], duals: Mapping[int, Any]) -> list[Any]:
    return [duals[index].primal if index in duals else x for index, x in enumerate(values)]


def _with_tangents(
    level: levels.Level, function: Transformable, symbols: Symbols, arguments: Sequence[Any]
) -> list[Any]:
    if duals := _tangents(arguments, function.differentiable):
        pushed = function.jvp(symbols, tuple(duals))
        if isinstance(pushed, str):
            return function.interpret(symbols, arguments, pushed)
        given = [*_primals(arguments, duals), *(dual.tangent for dual in duals.values())]
        results = call(pushed.function, symbols, given)
        for index in reversed(pushed.results):
            results[index] = forward_ad.make_dual(results[index], results.pop())
        return results
    if not isinstance(level, levels.Differentiation):
        return function.run(symbols, arguments)
    arguments = _each(level.unwrap, arguments)
    with level.left():
        results = call(function, symbols, arguments)
    return _each(level.wrap, results)


def attach(
    level: levels.Level,
    split: Split,
    symbols: Symbols,
    arguments: Sequence[Any],
    results: Sequence[Any],
    pushed: Pushforward | None = None,
) -> list[Any]:
    """The results of `split.forward` with their history and tangents. One that is None stays so."""
    outputs = list(results)
    linked = {
        at: level.without_history(y) for at in split.varying if (y := results[at]) is not None
    }
    if not linked:
        return outputs
    for index, y in linked.items():
        outputs[index] = y
    duals = _Duals(pushed, split, symbols, arguments, outputs) if pushed else None
    state = split, symbols, linked, [*arguments, *outputs], duals
    inputs = dict.fromkeys((*split.wrt, *(duals.given if duals else ())))
    level.apply(CompiledDerivative, state, *(arguments[index] for index in inputs))
    return duals.finished() if duals else outputs


class _Duals:
    """As in eager, tangents follow from results with their history, so hooks see those uses."""

    def __init__(
        self,
        pushed: Pushforward,
        split: Split,
        symbols: Symbols,
        arguments: Sequence[Any],
        results: list[Any],
    ) -> None:
        self._pushed, self._split, self._symbols, self._results = pushed, split, symbols, results
        self.given = _tangents(arguments, split.forward.differentiable)
        self._primals = _primals(arguments, self.given)
        # Each output of a node needs a tangent. These get zeros, which are taken off again.
        self._constant = tuple(at for at in split.varying if at not in pushed.results)
        self.constant_residuals = tuple(self._residuals_among(self._constant))
        # The residuals that have a tangent but no history. They get it after they are saved.
        self.late_residuals: dict[int, Any] = {}

    def _residuals_among(self, results: Iterable[int]) -> set[int]:
        return {len(self._primals) + at for at in results}.intersection(self._split.residuals)

    def tangents_of_outputs(self) -> tuple[Tensor, ...]:
        pushed, varying, results = self._pushed, self._split.varying, self._results
        with levels.forward_mode_available():
            values = [*self._primals, *(dual.tangent for dual in self.given.values())]
            for index, y in enumerate(results):
                values.append(forward_ad.unpack_dual(y).primal if index in varying else y)
            tangents = call(pushed.function, self._symbols, [values[at] for at in pushed.reads])
            found = dict(zip(pushed.results, tangents, strict=True))
            for index in found.keys() - set(varying):
                results[index] = forward_ad.make_dual(results[index], found[index])
                self.late_residuals |= dict.fromkeys(self._residuals_among([index]), results[index])
        return tuple(found[at] if at in found else torch.zeros_like(results[at]) for at in varying)

    def finished(self) -> list[Any]:
        return _primals(self._results, _tangents(self._results, self._constant))


def gradients(
    split: Split,
    symbols: Symbols,
    residuals: Mapping[int, Any],
    cotangents: Mapping[int, Tensor],
    wanted: Positions,
) -> dict[int, Tensor] | str:
    """By the positions of the arguments. One that no cotangent reaches has none."""
    pullback = split.forward.pullback(symbols, split, tuple(cotangents), wanted)
    if isinstance(pullback, str):
        return pullback
    arguments = [*(residuals[index] for index in pullback.reads), *cotangents.values()]
    return dict(zip(pullback.inputs, call(pullback.function, symbols, arguments), strict=True))


class CompiledDerivative(levels.FunctionOfOneLevel):
    @staticmethod
    def forward(ctx: Any, state: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.split, ctx.symbols, linked, values, ctx.duals = state
        ctx.linked, ctx.is_plain = list(linked), not any(map(is_wrapper, inputs))
        ctx.set_materialize_grads(False)
        residuals = {index: values[index] for index in ctx.split.residuals}
        ctx.scalars = {index: x for index, x in residuals.items() if not isinstance(x, Tensor)}
        ctx.tensors = [index for index in residuals if index not in ctx.scalars]
        ctx.constant = ctx.duals.constant_residuals if ctx.duals else ()
        ctx.late = ctx.duals.late_residuals if ctx.duals else {}
        ctx.save_for_backward(*map(residuals.get, ctx.tensors))
        return tuple(linked.values())

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> Any:
        duals, ctx.duals = ctx.duals, None  # It holds this node's outputs.
        return duals.tangents_of_outputs()

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *grads: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        split: Split = ctx.split
        given = {at: grad for at, grad in zip(ctx.linked, grads, strict=True) if grad is not None}
        edges = zip(split.wrt, ctx.next_functions, strict=False)
        wanted = tuple(index for index, (node, _) in edges if levels.is_waited_for(node))
        if not given or not wanted:
            return (None,) * len(ctx.needs_input_grad)
        residuals = _restored(ctx)
        with internals.without_autocast():
            found = gradients(split, ctx.symbols, residuals, given, wanted)
            if isinstance(found, str):
                # A split that saves just its arguments may turn out to have no pullback.
                if not split.recomputes:
                    raise RuntimeError(f"a compiled function cannot be differentiated: {found}")
                found = by_pytorch(split.forward, ctx.symbols, residuals, given, wanted, found)
        only_dual = (None,) * (len(ctx.next_functions) - len(split.wrt))
        return None, *map(found.get, split.wrt), *only_dual


class _OwnNode(levels.FunctionOfOneLevel):
    @staticmethod
    def forward(ctx: Any, data: Sequence[Tensor], history: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return data[0]

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return tangents[1]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return None, grads[0]


def _restored(ctx: Any) -> dict[int, Any]:
    saved = _each(levels.without_ended_levels, ctx.saved_tensors if ctx.tensors else ())
    residuals = ctx.scalars | dict(zip(ctx.tensors, saved, strict=True)) | ctx.late
    if not internals.backward_keeps_graph():
        ctx.late.clear()
    with outside_of_transforms() if ctx.is_plain else contextlib.nullcontext():
        duals = _tangents(residuals, ctx.constant)
    return residuals | {at: dual.primal for at, dual in duals.items()}


def by_pytorch(
    function: Transformable,
    symbols: Symbols,
    arguments: Mapping[int, Any],
    cotangents: Mapping[int, Tensor],
    wanted: Positions,
    reason: str,
) -> dict[int, Tensor]:
    """The gradients by autograd's own formulas, for which the function runs again op by op."""

    def forward(*inputs: Tensor) -> list[Tensor]:
        given = {**arguments, **dict(zip(wanted, inputs, strict=True))}
        results = function.interpret(symbols, [given[at] for at in sorted(given)], reason)
        return [results[index] for index in cotangents]

    pull_back: Any = torch.func.vjp(forward, *map(arguments.get, wanted))[1]
    return dict(zip(wanted, pull_back(list(cotangents.values())), strict=True))
