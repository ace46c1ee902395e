"""Ties a graph to its model, and guards whatever its passes learn from that."""

import threading
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from fulgurite import torch_internals as internals
from fulgurite.capture.names import Names, find, identity
from fulgurite.ir.binding import BUFFER
from fulgurite.ir.errors import PassFailed
from fulgurite.runtime.watching import Watch
from fulgurite.torch_internals import dynamo, sources, subclasses
from fulgurite.torch_internals.guards import guard, revisited


class _Call(threading.local):
    """The innermost call of a Program."""

    model: Any = None
    # It is captured from examples, so no optimizer has yet been given its parameters.
    is_ahead = False


CALL = _Call()


class ModelBinding:
    """A `Binding`. Once it is closed, it only repeats its answers, for passes that run again."""

    def __init__(
        self, graph: fx.GraphModule | None, values: Sequence[Any], *, is_lowered: bool
    ) -> None:
        """`values` are the inputs and the bound tensors. A revisited frame needs no `graph`."""
        self._root = _root_of_program if is_lowered else _outermost_running
        self._is_ahead, self._grad_mode = is_lowered and CALL.is_ahead, torch.is_grad_enabled()
        self._values: list[Any] | None = list(subclasses.leaves(values))
        is_traced = dynamo.is_tracing() or revisited() is not None
        given = zip(sources.of_inputs(graph) if is_traced else [], values, strict=False)
        self._sources = [sources.below(at, y) for at, x in given for y in subclasses.leaf_paths(x)]
        self._used = sources.used_modules() if is_traced else []
        self.names = Names(self._root(), sources.running_modules() if is_traced else (), self._used)
        found = map(self.names.of_weight, self._values)
        self._weights = [weight and weight[1] for weight in found]
        self._paths = [self.names.of_frame, *(self.names.path(x) for x, _ in self._used)]
        self._names_are_guarded = not is_traced
        self._read: dict[int, Watch] = {}
        self._added: dict[str, None] = {}
        # The parameters that no module holds, by their positions.
        self._loose: dict[int, tuple[str, weakref.ref[Tensor]]] = {}
        self._registered: list[tuple[nn.Module, str]] = []

    @property
    def all_names(self) -> object:
        return self._weights, self._paths

    @property
    def loose_names(self) -> dict[int, str]:
        return {position: name for position, (name, _) in self._loose.items()}

    def extend(self, values: Sequence[Any]) -> None:
        """Capture has added these arguments."""
        assert self._values is not None
        self._values += values
        self._weights += [(x and x[1]) or None for x in map(self.names.of_weight, values)]

    def go_on_from(self, other: "ModelBinding") -> None:
        """Take over what earlier passes have read and added, whose guards still hold."""
        self._read, self._added = dict(other._read), dict(other._added)

    def close(self, *, has_failed: bool) -> None:
        """A pipeline that has failed leaves the model as it was."""
        for owner, name in self._registered if has_failed else ():
            delattr(owner, name)
        self._registered = []
        self._values, self._sources, self._used, self._names_are_guarded = None, [], [], True

    def name_loose_parameters(self, names: Mapping[int, str]) -> None:
        """Capture has named each after the way to it. `names` are by position."""
        for position, x in enumerate(self._values or ()):
            if self._weights[position] == "" and position in names:
                self._loose[position] = names[position], weakref.ref(x)

    @property
    def weights(self) -> dict[str, Tensor]:
        found = {name: self.names.find(name) for name in (*self._weights, *self._added) if name}
        found |= {name: held() for name, held in self._loose.values()}
        return {name: x for name, x in found.items() if isinstance(x, Tensor)}

    @property
    def watches(self) -> Mapping[int, Watch]:
        """On each argument of @main that a pass has read, by its position."""
        return self._read

    def changed_since_read(self) -> list[str]:
        """The weights that no longer have the value that a pass read."""
        names, weights = dict(enumerate([*self._weights, *self._added])), self.weights
        names |= self.loose_names
        read = ((names[position], watch) for position, watch in self._read.items())
        return [name for name, x in read if name in weights and not x.is_unchanged(weights[name])]

    def added(self) -> list[Any]:
        """The last arguments of @main, which passes have added."""
        return list(map(self.names.find, self._added))

    def module_paths(self) -> Collection[str]:
        return self.names.paths

    def depend_on_names(self) -> None:
        if self._names_are_guarded:
            return
        self._names_are_guarded, root_now = True, self._root
        root, outside = root_now(), []
        for thing, source, name in self._reached_directly():
            if root is None or not _is_same(find(root, name), thing):
                outside.append((thing, source, name))
            else:
                sources.guard_source(
                    source,
                    lambda x, name=name: _is_same(find(root_now(), name), x),
                    f"{source.name} is {name or 'the model'}",
                )
        # Their names follow from their variables, unless one is a part of another.
        if not all(self.names.is_root(name) for _, _, name in outside):
            _guard_identities(outside)
        if root is None:
            guard(lambda: root_now() is None, "no module has called it")
        elif running := sources.running_modules():
            path = self.names.path(running[-1]) or ""
            if _is_same(find(root, path), running[-1]):
                guard(lambda: _is_running(find(root_now(), path)), f"it runs inside of {path!r}")

    def _reached_directly(self) -> list[tuple[Any, Any, str]]:
        """The modules and weights that the frame does not reach through another module."""
        assert self._values is not None
        modules = [(x, source, self.names.path(x) or "") for x, source in self._used]
        weights = [
            found
            for found in zip(self._values, self._sources, self._weights, strict=False)
            if found[2]
        ]
        known = {source for _, source in self._used}
        return [x for x in (*modules, *weights) if known.isdisjoint(sources.bases_of(x[1]))]  # pyright: ignore

    def read(self, position: int) -> Tensor:
        if position not in self._read:
            if self._values is None:
                raise PassFailed("the pass reads a tensor that it did not read when it first ran")
            self._read[position] = self._watch(position, [*self._values, *self.added()][position])
        copy = self._read[position].copy
        assert copy is not None
        with internals.on_real_tensors():
            return copy.clone()

    def _watch(self, position: int, x: Any) -> Watch:
        if not isinstance(x, Tensor):
            raise PassFailed(f"argument {position} is a number that changes, and no tensor")
        if not internals.has_plain_storage(x):
            raise PassFailed(f"argument {position} belongs to a transform, so no pass can read it")
        with internals.on_real_tensors():
            watch = Watch(x, keep_copy=True)

        def is_unchanged(now: Any) -> bool:
            with internals.on_real_tensors():
                is_plain = isinstance(now, Tensor) and internals.has_plain_storage(now)
                return is_plain and watch.is_unchanged(now)

        name, names = [*self._weights, *self._added][position], self.names
        source = self._sources[position] if position < len(self._sources) else None
        text = f"{name or getattr(source, 'name', 'a tensor')} has the value that a pass read"
        if source is not None:
            sources.guard_source(source, is_unchanged, text)
        elif name in self._added:
            guard(lambda: is_unchanged(names.find(name)), text)
        else:  # The graph holds this very tensor.
            held = weakref.ref(x)
            guard(lambda: is_unchanged(held()), text)
        return watch

    def add_parameter(self, name: str, initial: Tensor | None) -> tuple[Tensor, bool]:
        if (x := self.names.find(name)) is None and self._values is not None:
            x = self._register(name, initial)
        # Under `functional_call` and `DataParallel`, a parameter is a tensor of the plain class.
        if not isinstance(x, Tensor) or not internals.has_plain_storage(x) or self._is_buffer(x):
            raise PassFailed(f"the model's {name} is no plain parameter, but a {type(x).__name__}")
        if self._values is not None and name not in self._added:
            self._added[name] = None
            names, traits = self.names, _traits(x)
            guard(lambda: _traits(names.find(name)) == traits, f"{name} keeps its type")
            # The parameter is looked up in this model, so an equal one needs a graph of its own.
            _guard_identities(self._reached_directly())
        return x, self._grad_mode

    def _is_buffer(self, x: Tensor) -> bool:
        return self._values is not None and BUFFER in (self.names.of_weight(x) or ())

    def _register(self, name: str, initial: Tensor | None) -> nn.Parameter:
        path, _, leaf = name.rpartition(".")
        if not isinstance(owner := self.names.find(path), nn.Module):
            raise PassFailed(f"the parameter {name} needs a module, but there is none at {path!r}")
        if not isinstance(initial, Tensor):
            raise PassFailed(f"the model has no parameter {name}; give a tensor to start it from")
        if not self._is_ahead:
            raise PassFailed(
                f"the parameter {name} would appear only now, at a call, so an optimizer would "
                "miss it; give example inputs to lower(), or add it to the model beforehand"
            )
        with internals.on_real_tensors(), torch.inference_mode(False):
            is_trained = initial.is_floating_point() or initial.is_complex()
            owner.register_parameter(leaf, x := nn.Parameter(initial.detach().clone(), is_trained))
        self._registered.append((owner, leaf))
        return x


def _guard_identities(reached: Sequence[tuple[Any, Any, str]]) -> None:
    for thing, source, _ in reached:
        same = weakref.ref(thing)
        sources.guard_source(
            source, lambda x, same=same: x is same(), f"___check_obj_id({source.name}, 0)"
        )


def _root_of_program() -> nn.Module | None:
    model = getattr(CALL.model, "__self__", CALL.model)
    return model if isinstance(model, nn.Module) else _outermost_running()


def _outermost_running() -> nn.Module | None:
    return next(iter(sources.running_modules()), None)


def _is_running(module: Any) -> bool:
    return any(_is_same(module, innermost) for innermost in sources.running_modules()[-1:])


def _is_same(a: Any, b: Any) -> bool:
    return identity(a) == identity(b)


def _traits(x: Any) -> object:
    return isinstance(x, Tensor) and (
        type(x),
        x.shape,
        x.stride(),
        x.dtype,
        x.device,
        x.requires_grad,
    )
