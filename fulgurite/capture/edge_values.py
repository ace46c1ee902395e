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

from fulgurite import torch_internals as internals
from fulgurite.capture.data_symbols import DataSymbols
from fulgurite.capture.functionalize.slots import Memory
from fulgurite.capture.recorder import Recorder
from fulgurite.dialects.torch.fakes import SYMBOLIC
from fulgurite.ir import layouts, sizes
from fulgurite.ir.errors import Undecided
from fulgurite.runtime.generators import GeneratorStates
from fulgurite.torch_internals.gradients import storage_of

_EDGES = {"d": (0, 1), "m": (-1, 0, 1)}


class _Tensor(NamedTuple):
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device
    # The position of an argument whose memory it has.
    base: int | None = None


class EdgeValues:
    def __init__(self, recorder: Recorder, data: DataSymbols) -> None:
        self._recorder, self._data, self._fakes = recorder, data, recorder.fakes
        self._outcomes: dict[Hashable, list[Any] | None] = {}
        # Memories that are one only at some sizes, and how many writes they had seen by then.
        self._maybe_shared: list[tuple[Memory, Memory, int]] = []

    def call(self, node: fx.Node, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        """What `run` gives for a node, once that is shown to hold for every value."""
        data, given = self._data, internals.tree_leaves((args, kwargs))
        names = sizes.data_symbols_in(list(map(self._extents, given))) if data.blocks else ()
        known, earlier = len(data.blocks), self._fakes.shape_env.assumptions
        try:
            result = run()
        except (RuntimeError, ValueError, TypeError, ArithmeticError, AssertionError) as error:
            if not names and len(data.blocks) == known:
                raise
            reason = str(error).partition("\n")[0]
            raise Undecided(f"it cannot take a size that depends on data: {reason}") from None
        if not data.blocks or isinstance(node.target, internals.HigherOrderOperator):
            return result
        self._fakes.collect_assertions()
        asserted, data.asserted = data.asserted, []
        counted = set(list(data.blocks)[known:]) - data.formulas.keys()
        if counted & sizes.data_symbols_in(asserted):
            raise Undecided("it relies on a count that it has just made")
        if not any(map(torch.is_tensor, given)) and isinstance(result, (*SYMBOLIC, int, float)):
            is_arithmetic = names and all(isinstance(x, (*SYMBOLIC, int, float)) for x in args)
            return data.arithmetic(node.target, args, result) if is_arithmetic else result
        for values in _assignments(sorted(x for x in names if x[0] in _EDGES)):
            self._compare(node, args, kwargs, result, values, earlier, known)
        return result

    def _extents(self, leaf: Any) -> Any:
        numbers = leaf.shape if isinstance(leaf, torch.Tensor) else (leaf,)
        if isinstance(leaf, slice):
            numbers = leaf.start, leaf.stop, leaf.step
        return [self._fakes.size(x) for x in numbers if isinstance(x, SYMBOLIC)]

    def _compare(
        self,
        node: fx.Node,
        args: Any,
        kwargs: Any,
        result: Any,
        edges: Mapping[str, int | None],
        earlier: Sequence[sizes.Size],
        known: int,
    ) -> None:
        shape_env, data = self._fakes.shape_env, self._data
        values = {name: shape_env[name] if x is None else x for name, x in edges.items()}
        for name in list(data.blocks)[known:]:
            if (
                name in data.formulas
                and sizes.data_symbols_in(data.formulas[name]) <= values.keys()
            ):
                values[name] = self._at(data.formulas[name], values)

        def hold(conditions: Sequence[sizes.Size]) -> bool:
            return all(self._at(x, values) in (None, True) for x in conditions)

        tensors = list(filter(torch.is_tensor, internals.tree_leaves((args, kwargs))))
        described = fx.node.map_aggregate((args, kwargs), lambda x: self._described(x, values))
        shapes = (self._described(x, values).shape for x in tensors)
        if not hold(earlier) or any(size < 0 for shape in shapes for size in shape):
            return
        if (key := (node.target, repr(described))) not in self._outcomes:
            self._outcomes[key] = _outcome(node, *described)
        is_let_through = hold(shape_env.assumptions[len(earlier) :])
        is_let_through = is_let_through and all(x >= 0 for n, x in values.items() if n[0] == "d")
        if (outcome := self._outcomes[key]) is None:
            if is_let_through:
                self._exclude(node, described, edges)
        elif not is_let_through or not self._agree(result, outcome, tensors, values):
            raise Undecided("it does something else where a size that depends on data is 0 or 1")

    def _at(self, size: sizes.Size, values: Mapping[str, Any]) -> Any:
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
        strides = map(self._fakes.size, leaf.stride())
        steps = (
            self._fakes.shape_env.hint(x) if self._at(x, values) is None else self._at(x, values)
            for x in strides
        )
        return _Tensor(tuple(map(at, leaf.shape)), tuple(steps), leaf.dtype, leaf.device)

    def _agree(
        self, result: Any, outcome: Sequence[Any], tensors: Sequence[Any], values: Mapping[str, Any]
    ) -> bool:
        leaves = internals.tree_leaves(result)
        if len(leaves) != len(outcome):
            return False
        for leaf, eagers in zip(leaves, outcome, strict=True):
            ours = self._described(leaf, values)
            if not isinstance(ours, _Tensor) or not isinstance(eagers, _Tensor):
                if None not in (ours, eagers) and ours != eagers:
                    return False
                continue
            pairs = list(zip(ours.shape, eagers.shape, strict=False))
            if len(ours.shape) != len(eagers.shape) or any(
                None not in p and p[0] != p[1] for p in pairs
            ):
                return False
            if all(map(all, pairs)):
                if not layouts.same_layout(ours.shape, ours.strides, eagers.strides):
                    return False
                self._note_sharing(leaf, tensors, eagers.base)
        return True

    def _note_sharing(self, y: torch.Tensor, tensors: Sequence[Any], base: int | None) -> None:
        own = self._recorder.slot(y).memory
        if base is not None and (other := self._recorder.slot(tensors[base]).memory) is not own:
            self._maybe_shared.append((own, other, own.writes + other.writes))

    def _exclude(self, node: fx.Node, described: Any, edges: Mapping[str, int | None]) -> None:
        """Raise at run time, as eager does there. A shape function's word is not enough for it."""
        if len(edges) > 1 or not _really_raises(node, *described):
            raise Undecided("it may raise where a size that depends on data is 0 or 1")
        ((name, value),) = edges.items()
        is_least = name[0] == "d" and value == 0
        self._data.require("gt" if is_least else "ne", sizes.symbol(name), value)

    def check_sharing(self, outputs: Sequence[Any]) -> None:
        """Call at the end of the graph. No write or result may show what shares memory."""
        returned = {self._recorder.memory(y) for y in outputs if self._maybe_shared}
        for own, other, writes in self._maybe_shared:
            are_visible = own in returned and (other in returned or other.argument is not None)
            if are_visible or own.writes + other.writes != writes:
                raise Undecided("a copy is a view where a size that depends on data is 1")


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


def _outcome(node: fx.Node, args: Any, kwargs: Any) -> list[Any] | None:
    """What a call gives on fakes of these plain sizes. None if it raises."""

    def described(y: Any) -> Any:
        if not isinstance(y, torch.Tensor):
            return None if isinstance(y, SYMBOLIC) else y
        shape, strides = (tuple(map(described, each)) for each in (y.shape, y.stride()))
        bases = (at for at, x in enumerate(tensors) if storage_of(x) == storage_of(y))
        return _Tensor(shape, strides, y.dtype, y.device, next(bases, None))

    with _quietly(), internals.FakeTensorMode(shape_env=internals.ShapeEnv()):
        try:
            result, tensors = _run(node, args, kwargs, lambda x: _empty(x, x.device))
        except Exception:  # noqa: BLE001 - Shape functions raise classes of every kind.
            return None
        return list(map(described, internals.tree_leaves(result)))


def _empty(x: _Tensor, device: torch.device) -> torch.Tensor:
    return torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device=device)


def _really_raises(node: fx.Node, args: Any, kwargs: Any) -> bool:
    """On the CPU and on zeros. Only PyTorch's own functions are run, which have no effects."""
    module = getattr(node.target, "__module__", None) or "torch"
    may_be_custom = isinstance(node.target, internals.OpOverload | internals.OpOverloadPacket)
    if may_be_custom or module.partition(".")[0] not in ("torch", "_operator"):
        return False

    def zeros(x: _Tensor) -> torch.Tensor:
        tensor = _empty(x, torch.device("cpu"))
        tensor.untyped_storage().fill_(0)
        return tensor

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
