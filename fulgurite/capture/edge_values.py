"""Holds each call that takes a size from data to what eager does where that size is 0 or 1.

PyTorch traces such a call as for a larger size. But at 1, `squeeze()` drops a dimension, an operand
is broadcast, and `reshape` may give a view. At 0, some calls raise.
"""

import contextlib
import logging
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.node import map_aggregate

from fulgurite import torch_internals as internals
from fulgurite.capture.data_numbers import arithmetic
from fulgurite.capture.functionalize.slots import Memory
from fulgurite.capture.recorder import Recorder
from fulgurite.dialects.torch.fakes import SYMBOLIC
from fulgurite.ir import layouts, sizes
from fulgurite.ir.errors import Undecided
from fulgurite.ir.sizes import Size
from fulgurite.runtime.generators import GeneratorStates
from fulgurite.torch_internals.gradients import storage_of

_EDGES = {"d": (0, 1), "m": (-1, 0, 1)}
_AUTOGRAD_CALLS = (torch.autograd.grad, "backward", "register_hook", "retain_grad")
_MAY_BE_A_VIEW = "a copy is a view where a size that depends on data is 0 or 1"
_SIZES = (int, torch.SymInt, torch.Size)


class _Tensor(NamedTuple):
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device
    # The position of an argument whose memory it has.
    base: int | None = None
    # Whether it is that very argument.
    is_given: bool = False


class _Call(NamedTuple):
    node: fx.Node
    # The positional and the named ones.
    arguments: tuple[Any, Any]
    result: Any
    # The module's assumptions before the call, and those that it has added.
    earlier: Sequence[Size]
    added: Sequence[Size]
    # How the symbols follow from others that it has defined on its way.
    formulas: Mapping[str, Size]


class EdgeValues:
    """Where the recorder has no `data`, as in a branch of `cond`, nothing may be assumed."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._fakes = recorder, recorder.fakes
        self._outcomes: dict[Hashable, list[Any] | None] = {}
        # Memories that are one only at some sizes, and how many writes they had seen by then.
        self._maybe_shared: list[tuple[Memory, Memory, int]] = []

    def call(self, node: fx.Node, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        """What `run` gives for a node, once that is shown to hold for every value."""
        fakes, data = self._fakes, self._recorder.data
        known, earlier = len(data.symbols) if data else 0, fakes.shape_env.assumptions
        asserted: list[Size] = []
        outer, fakes.on_assertion = fakes.on_assertion, asserted.append if data else None
        try:
            result = run()
            fakes.collect_assertions()
        except (RuntimeError, ValueError, TypeError, ArithmeticError, AssertionError) as error:
            has_made = data is not None and len(data.symbols) > known
            if not (has_made or (fakes.has_data_symbols and self._symbols_in(args, kwargs))):
                raise
            reason = str(error).partition("\n")[0]
            raise Undecided(f"it cannot take a size that depends on data: {reason}") from None
        finally:
            fakes.on_assertion = outer
        if not fakes.has_data_symbols:
            return result
        made = dict(list(data.symbols.items())[known:]) if data else {}
        if any(made.get(name, 0) is None for name in sizes.data_symbols_in(asserted)):
            raise Undecided("it relies on a count that it has just made")
        for condition in asserted:
            fakes.shape_env.check_at_run_time(condition)
        given, names = internals.tree_leaves((args, kwargs)), self._symbols_in(args, kwargs)
        if names and all(isinstance(x, (*SYMBOLIC, int, float)) for x in (*given, result)):
            return arithmetic(self._recorder, node.target, given, result)
        if names and node.target == "stride":
            raise Undecided("it reads strides, which may be others where a size is 0 or 1")
        if _is_plain(node):
            formulas = {name: x for name, x in made.items() if x is not None}
            added = fakes.shape_env.assumptions[len(earlier) :]
            call = _Call(node, (args, kwargs), result, earlier, added, formulas)
            for edges in _assignments(sorted(x for x in names if x[0] in _EDGES)):
                self._compare(call, edges)
        return result

    def _symbols_in(self, *arguments: Any) -> frozenset[str]:
        return sizes.data_symbols_in(list(map(self._extents, internals.tree_leaves(arguments))))

    def _extents(self, leaf: Any) -> list[Size]:
        numbers = leaf.shape if isinstance(leaf, torch.Tensor) else (leaf,)
        if isinstance(leaf, slice):
            numbers = leaf.start, leaf.stop, leaf.step
        return [self._fakes.size(x) for x in numbers if isinstance(x, SYMBOLIC)]

    def _compare(self, call: _Call, edges: Mapping[str, int | None]) -> None:
        values = self._values(call, edges)

        def hold(conditions: Sequence[Size]) -> bool:
            return all(self._at(x, values) in (None, True) for x in conditions)

        tensors = list(filter(torch.is_tensor, internals.tree_leaves(call.arguments)))
        shapes = (self._described(x, values).shape for x in tensors)
        if not hold(call.earlier) or any(size < 0 for shape in shapes for size in shape):
            return
        counts = (x for name, x in values.items() if name[0] == "d")
        is_let_through = hold(call.added) and min(counts, default=0) >= 0
        if (outcome := self._outcome(call, values)) is None:
            if is_let_through:
                self._exclude(call, edges)
        elif not is_let_through or not self._agree(call, outcome, tensors, values):
            raise Undecided("it does something else where a size that depends on data is 0 or 1")

    def _values(self, call: _Call, edges: Mapping[str, int | None]) -> dict[str, Any]:
        values = {
            name: self._fakes.shape_env[name] if x is None else x for name, x in edges.items()
        }
        for name, formula in call.formulas.items():
            if (value := self._at(formula, values)) is not None:
                values[name] = value
        return values

    def _at(self, size: Size, values: Mapping[str, Any]) -> Any:
        """None if it depends on a count that is not among `values`. Floats have their hints."""
        names, shape_env = sizes.symbols_in(size), self._fakes.shape_env
        if any(name[0] in _EDGES and name not in values for name in names):
            return None
        return sizes.evaluate(size, {name: shape_env[name] for name in names} | dict(values))

    def _described(self, leaf: Any, values: Mapping[str, Any]) -> Any:
        def at(number: Any) -> Any:
            return self._at(self._fakes.size(number), values)

        if not isinstance(leaf, torch.Tensor):
            return at(leaf) if isinstance(leaf, SYMBOLIC) else leaf
        if type(leaf) is not internals.FakeTensor:
            raise Undecided(f"a size of a {type(leaf).__name__} depends on data")
        # A stride may mention the size of another tensor, such as that of a slice's base.
        strides = (self._fakes.hint(x) if at(x) is None else at(x) for x in leaf.stride())
        return _Tensor(tuple(map(at, leaf.shape)), tuple(strides), leaf.dtype, leaf.device)

    def _arguments(self, call: _Call, values: Mapping[str, Any]) -> Any:
        return map_aggregate(call.arguments, lambda x: self._described(x, values))

    def _outcome(self, call: _Call, values: Mapping[str, Any]) -> list[Any] | None:
        described = self._arguments(call, values)
        if (key := (call.node.target, repr(described))) not in self._outcomes:
            self._outcomes[key] = _on_fakes(call.node, *described)
        return self._outcomes[key]

    def _agree(
        self, call: _Call, outcome: Sequence[Any], tensors: Sequence[Any], values: Mapping[str, Any]
    ) -> bool:
        leaves = internals.tree_leaves(call.result)
        if len(leaves) != len(outcome):
            return False
        for leaf, eagers in zip(leaves, outcome, strict=True):
            ours = self._described(leaf, values)
            if not isinstance(ours, _Tensor) or not isinstance(eagers, _Tensor):
                if None not in (ours, eagers) and ours != eagers:
                    return False
                continue
            pairs = list(zip(ours.shape, eagers.shape, strict=False))
            differs = any(None not in pair and pair[0] != pair[1] for pair in pairs)
            if differs or len(ours.shape) != len(eagers.shape):
                return False
            is_new = all(leaf is not x for x in tensors)
            if eagers.is_given and is_new and not _is_only_reader(call.node):
                raise Undecided(_MAY_BE_A_VIEW)
            if all(map(all, pairs)):  # It is known not to be empty.
                if not layouts.same_layout(ours.shape, ours.strides, eagers.strides):
                    return False
                if eagers.base is not None:
                    self._note_sharing(leaf, tensors[eagers.base])
        return True

    def _note_sharing(self, y: torch.Tensor, x: torch.Tensor) -> None:
        own, other = (self._recorder.slot(each).memory for each in (y, x))
        if own is not other:
            if self._recorder.data is None:
                raise Undecided(_MAY_BE_A_VIEW)
            self._maybe_shared.append((own, other, own.writes + other.writes))

    def _exclude(self, call: _Call, edges: Mapping[str, int | None]) -> None:
        """Raise at run time, as eager does there. A shape function's word is not enough for it."""
        data, usual = self._recorder.data, self._values(call, dict.fromkeys(edges))
        is_the_cause = len(edges) == 1 and self._outcome(call, usual) is not None
        arguments = self._arguments(call, self._values(call, edges))
        if data is None or not is_the_cause or not _really_raises(call.node, *arguments):
            raise Undecided("it may raise where a size that depends on data is 0 or 1")
        ((name, value),) = edges.items()
        data.require("gt" if (name[0], value) == ("d", 0) else "ne", sizes.symbol(name), value)

    def check_sharing(self, outputs: Sequence[Any]) -> None:
        """Call at the end of the graph. No write or result may show what shares memory."""
        returned = {self._recorder.memory(y) for y in outputs if self._maybe_shared}
        copies: dict[Memory, set[Memory]] = {}
        for own, other, writes in self._maybe_shared:
            alike = copies[own] = copies.setdefault(other, {other})
            alike.add(own)
            visible = [x for x in alike if x in returned or x.argument is not None]
            if len(visible) > 1 or own.writes + other.writes != writes:
                raise Undecided(_MAY_BE_A_VIEW)


def _is_only_reader(node: fx.Node) -> bool:
    """Whether no other call gets its tensor. A hook or a gradient would tell that from a copy."""
    given = node.all_input_nodes[0].meta.get("example_value")
    holders = [x for x in node.graph.nodes if x.meta.get("example_value") is given]
    readers = {user for x in holders for user in x.users} - {node, *holders}
    only_measure = (isinstance(x.meta.get("example_value"), _SIZES) for x in readers)
    return all(x.op != "placeholder" for x in holders) and all(only_measure)


def _is_plain(node: fx.Node) -> bool:
    """Whether it can run by itself, on tensors without a history."""
    is_ours = (getattr(node.target, "__module__", None) or "").startswith("fulgurite.")
    has_regions = isinstance(node.target, internals.HigherOrderOperator)
    return not (is_ours or has_regions or node.target in _AUTOGRAD_CALLS)


def _assignments(names: Sequence[str]) -> Iterator[dict[str, int | None]]:
    """Each symbol alone at each of its edges, where None is a usual value, and all together."""
    for name in names:
        yield from (dict.fromkeys(names) | {name: value} for value in _EDGES[name[0]])
    yield from (dict.fromkeys(names, value) for value in _EDGES["d"] if len(names) > 1)


def _run(node: fx.Node, args: Any, kwargs: Any, make: Callable[[_Tensor], Any]) -> Any:
    tensors: list[torch.Tensor] = []

    def made(item: Any) -> Any:
        if isinstance(item, _Tensor):
            tensors.append(make(item))
            return tensors[-1]
        if isinstance(item, dict):
            return {name: made(x) for name, x in item.items()}
        if isinstance(item, list):
            return list(map(made, item))
        return tuple(map(made, item)) if isinstance(item, tuple) else item

    args, kwargs = list(made(args)), made(kwargs)
    target: Any = node.target
    function = getattr(args.pop(0), target) if node.op == "call_method" else target
    return function(*args, **kwargs), tensors


def _on_fakes(node: fx.Node, args: Any, kwargs: Any) -> list[Any] | None:
    """What a call gives on fakes of these plain sizes. None if it raises."""

    def described(y: Any) -> Any:
        if not isinstance(y, torch.Tensor):
            return None if isinstance(y, SYMBOLIC) else y
        shape, strides = (tuple(map(described, each)) for each in (y.shape, y.stride()))
        bases = (at for at, x in enumerate(tensors) if storage_of(x) == storage_of(y))
        is_given = any(x is y for x in tensors)
        return _Tensor(shape, strides, y.dtype, y.device, next(bases, None), is_given)

    with _quietly(), internals.FakeTensorMode(shape_env=internals.ShapeEnv()):
        try:
            result, tensors = _run(node, args, kwargs, _empty)
        except Exception:  # noqa: BLE001 - Shape functions raise classes of every kind.
            return None
        return list(map(described, internals.tree_leaves(result)))


def _empty(x: _Tensor) -> torch.Tensor:
    return torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device=x.device)


def _really_raises(node: fx.Node, args: Any, kwargs: Any) -> bool:
    """On the CPU and on zeros. Only PyTorch's own functions are run, which have no effects."""
    module = getattr(node.target, "__module__", None) or "torch"
    may_be_custom = isinstance(node.target, internals.OpOverload | internals.OpOverloadPacket)
    if may_be_custom or module.partition(".")[0] not in ("torch", "_operator"):
        return False

    def zeros(x: _Tensor) -> torch.Tensor:
        length = max(layouts.last_offset(x.shape, x.strides), 0) + 1
        return torch.zeros(length, dtype=x.dtype, device="cpu").as_strided(x.shape, x.strides)

    with _quietly(), GeneratorStates([torch.device("cpu")]).revisited():
        try:
            _run(node, args, kwargs, zeros)
        except NotImplementedError:
            return False
        except (RuntimeError, IndexError, ValueError, ArithmeticError):
            return True
    return False


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)  # A fake tensor logs each error that it raises.
    try:
        with internals.on_real_tensors(), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
