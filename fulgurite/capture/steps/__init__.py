"""Records the calls of a training step, each of which is one node of Dynamo's graph."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import attrs
import torch
from torch import Tensor, fx

from fulgurite import torch_internals as internals
from fulgurite.capture.steps.leaves import Condition, Leaf, Leaves
from fulgurite.capture.steps.optimizers import rates_of, record_step
from fulgurite.capture.steps.outside import Outside
from fulgurite.capture.steps.scaling import Scaler
from fulgurite.ir.errors import Unsupported
from fulgurite.runtime.exchange import Exchange, used_up
from fulgurite.torch_internals import training
from fulgurite.torch_internals.faithful.steps.nodes import step_call
from fulgurite.torch_internals.gradients import is_used_up, leaves_behind

if TYPE_CHECKING:
    from fulgurite.capture.interpreter import GraphRecorder


@attrs.frozen
class Step:
    """What a graph with such calls needs besides its module."""

    exchange: Exchange
    # Of the further arguments.
    examples: Sequence[Any]
    # For its guards: on the objects that it holds, and on some arguments by their positions.
    holds: Callable[[], bool]
    conditions: dict[int, Condition]


def is_step(graph: fx.GraphModule) -> bool:
    return any(map(step_call, graph.graph.nodes))


class StepRecorder:
    def __init__(self, graphs: "GraphRecorder", outside: Outside) -> None:
        self._graphs, self._outside, self._leaves = graphs, outside, Leaves(outside)
        self._scalers: dict[Any, Scaler] = {}
        self._schedules = Counter[Any]()
        self._has_backward = False

    def record(self, node: fx.Node, args: Sequence[Any]) -> Any:
        call = step_call(node)
        assert call is not None
        owners, leaves = [owner() for owner in call.owners], self._leaves
        match call.name.split("."):
            case ["backward"]:
                return self._backward(*args)
            case ["get_grad"]:
                return _as_expected(leaves.grad(leaves.of(args[0])), node)
            case ["set_grad"]:
                return leaves.assign(leaves.of(args[0]), args[1])
            case ["zero_grad"]:
                return leaves.zero(self._members(owners, args[0]), args[1])
            case ["optimizer", "zero_grad"]:
                return leaves.zero(leaves.of_owner(*owners), *args)
            case ["optimizer", "step"]:
                return record_step(self._outside, leaves, owners[0], args[0], skips=None)
            case ["scheduler", "step"]:
                return self._schedule(*owners)
            case ["scaler", method]:
                scaler = self._scaler(owners[0], args[0].device if method == "scale" else None)
                return getattr(scaler, method)(*owners[1:], *args)
        clip, members = getattr(torch.nn.utils, call.name), self._members(owners, args[0])
        return _as_expected(self._clip(clip, members, args[1]), node)

    def _members(self, modules: Sequence[Any], tensors: Sequence[Tensor]) -> list[Leaf]:
        return self._leaves.of_owner(*modules) if modules else [*map(self._leaves.of, tensors)]

    def _backward(self, outputs: Any, cotangents: Any, inputs: Any, keeps: bool) -> None:
        if not all(y.requires_grad for y in outputs) or (
            cotangents is None and not all(y.numel() == 1 and not y.is_complex() for y in outputs)
        ):
            raise Unsupported("backward is given what it refuses")
        recorder, leaves = self._graphs.recorder, self._leaves
        wanted = list({id(x): x for x in inputs or leaves_behind(outputs)}.values())
        if not all(x in recorder.slots and x.requires_grad for x in wanted):
            raise Unsupported("backward goes through ops that ran before this graph")
        for leaf in (x for x in map(leaves.of, wanted) if x.position is not None):
            leaves.keep(leaf, _is_plain_leaf)
            with internals.on_real_tensors():
                if not _is_plain_leaf(leaves.real(leaf)):
                    raise Unsupported("a leaf has a hook, or a grad_dtype of its own")
        self._outside.require(lambda: not torch.is_anomaly_enabled(), "anomalies are detected")
        options = {"retain_graph": keeps, "allow_unused": True}
        found = self._graphs.gradients.record((outputs, wanted, cotangents), options, None)
        for x, partial in zip(wanted, found, strict=True):
            if partial is not None:
                leaves.accumulate(leaves.of(x), partial)
        self._has_backward = True

    def _clip(self, clip: Any, members: Sequence[Leaf], options: dict[str, Any]) -> Any:
        holders = [SimpleNamespace(grad=self._leaves.grad(leaf)) for leaf in members]
        if all(holder.grad is None for holder in holders):
            raise Unsupported("it clips no gradient")
        return clip(holders, **{**options, "foreach": False})

    def _scaler(self, scaler: Any, device: torch.device | None) -> Scaler:
        if scaler not in self._scalers:
            self._scalers[scaler] = Scaler(self._outside, self._leaves, scaler, device)
        return self._scalers[scaler]

    def _schedule(self, scheduler: Any) -> None:
        """It steps after the graph, which must therefore not run if that would raise."""
        outside, held = self._outside, self._outside.hold(scheduler)
        outside.require_unread(lambda: rates_of(held().optimizer))
        outside.afterwards(lambda *_: held().step())
        self._schedules[scheduler] += 1
        trial = functools.partial(_try_steps, held, self._schedules[scheduler])
        outside.exchange.trials.append(trial)

    def finish(self, outputs: Sequence[Any]) -> tuple[list[Any], Step]:
        """This gives all that @main returns. Call at the end of the graph."""
        outside, outputs = self._outside, list(outputs)
        if any(map(self._leaves.is_new_with_grad, outputs)):
            raise Unsupported("a tensor that it makes leaves the graph with a .grad")
        for index, y in enumerate(outputs):
            if self._has_backward and isinstance(y, Tensor):
                with self._graphs.recorder.rehearsing():
                    is_spent = is_used_up(y)
                if is_spent:
                    outputs[index] = y.detach()
                    outside.afterwards(functools.partial(_use_up, index))
        for scaler in self._scalers.values():
            scaler.finish()
        conditions = self._leaves.finish()
        outside.exchange.count = len(outputs)
        returned = [*outputs, *outside.results]
        if not any(isinstance(y, Tensor) and not y.is_leaf for y in (*returned, *outside.fakes)):
            self._graphs.saved.forget()
        step = Step(
            outside.exchange, outside.examples[outside.first :], outside.guard(), conditions
        )
        return returned, step


def _is_plain_leaf(x: Tensor) -> bool:
    return x.is_leaf and x.grad_dtype == x.dtype and not training.has_gradient_hooks(x)  # pyright: ignore


def _as_expected(found: Tensor | None, node: fx.Node) -> Tensor | None:
    """Dynamo has traced on with a guess."""

    def kind(x: Any) -> object:
        numbers = () if x is None else (*x.shape, *x.stride())
        static = [n if isinstance(n, int) else None for n in numbers]
        return x is not None and (x.dtype, x.device, x.requires_grad, static)

    if kind(found) != kind(node.meta["example_value"]):
        raise Unsupported("a gradient is not what Dynamo took it for")
    return found


def _try_steps(scheduler: Callable[[], Any], count: int, _: Sequence[Any]) -> str | None:
    try:
        with training.on_trial(scheduler()):
            for _step in range(count):
                scheduler().step()
    except Exception as error:  # noqa: BLE001 - Eager raises it again, at the right moment.
        return f"the scheduler raises {type(error).__name__}"
    return None


def _use_up(index: int, _: Sequence[Any], results: list[Any]) -> None:
    results[index] = used_up(results[index])
