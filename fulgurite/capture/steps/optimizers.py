"""The step of SGD, Adam and AdamW as pointwise ops on each parameter.

Python works out the hyperparameters and bias corrections before each call, in double precision as
eager does. They are arguments of the graph, so a schedule never recompiles it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fulgurite import torch_internals as internals
from fulgurite.capture.steps.leaves import Leaf, Leaves
from fulgurite.capture.steps.outside import Outside, layout_of
from fulgurite.dialects import prim
from fulgurite.dialects.torch.autograd import detach
from fulgurite.dialects.torch.scalars import ARITHMETIC
from fulgurite.ir.errors import Unsupported
from fulgurite.ir.value import Value
from fulgurite.torch_internals import training

_FLAGS = "amsgrad", "maximize", "nesterov", "decoupled_weight_decay", "foreach", "fused"
Group = dict[str, Any]


def _traits(optimizer: Any) -> object:
    """All that decides which ops a step has."""
    return training.obstacle_to_step(optimizer) or [
        (
            *map(group.get, _FLAGS),
            *(group.get(name, 0) != 0 for name in ("weight_decay", "momentum")),
            "betas" in group and group["betas"][0] > 0.5,
            len(group["params"]),
        )
        for group in optimizer.param_groups
    ]


def rates_of(optimizer: Any) -> list[Any]:
    return [group["lr"] for group in optimizer.param_groups]


def _counts(optimizer: Any) -> list[Tensor]:
    return [x for state in optimizer.state.values() if isinstance(x := state.get("step"), Tensor)]


def _are_apart(counts: Sequence[Tensor]) -> bool:
    return len(set(map(Tensor.data_ptr, counts))) == len(counts)


def record_step(
    outside: Outside, leaves: Leaves, optimizer: Any, rates: dict[int, Any], skips: Tensor | None
) -> None:
    """`rates` replace the learning rates of some groups. If `skips` is true, nothing changes."""
    held, _ = outside.hold(optimizer), leaves.of_owner(optimizer)
    grouped = [[*map(leaves.of_parameter, group["params"])] for group in optimizer.param_groups]
    outside.require_unread(lambda: [*rates_of(held()), *_counts(held())])
    outside.require(lambda: _are_apart(_counts(held())), "two parameters share a count of steps")
    outside.keep(lambda: _traits(held()))
    was_skipped = None if skips is None else outside.result(skips)
    kind = _SGD if isinstance(optimizer, torch.optim.SGD) else _Adam
    commits = [
        kind(outside, leaves, held, index, rates.get(index), skips).record(trained)
        for index, members in enumerate(grouped)
        if (trained := [leaf for leaf in members if leaves.grad(leaf) is not None])
    ]

    def finish(arguments: Sequence[Any], results: Sequence[Any]) -> None:
        is_done = was_skipped is None or not was_skipped(results).item()
        # A fused optimizer is called even then, and makes its state.
        if is_done or training.unscales_by_itself(held()):
            training.note_step(held())
            for commit in commits:
                commit(arguments, is_done)

    outside.afterwards(finish)


class _Update:
    """Of one group. No function that it leaves behind may hold it, since it holds the trace."""

    def __init__(
        self,
        outside: Outside,
        leaves: Leaves,
        optimizer: Callable[[], Any],
        index: int,
        rate: Any,
        skips: Tensor | None,
    ) -> None:
        self._outside, self._leaves, self._optimizer = outside, leaves, optimizer
        self._skips = None if skips is None else outside.recorder.read(skips)
        self._numbers: dict[str, Any] = {}
        self._group = group = lambda: optimizer().param_groups[index]
        self.options: Group = group()
        # None unless the graph has computed it.
        self._rate = outside.recorder.read(rate)
        # The first parameter of the same age as the one that is being updated, and that age.
        self._age: tuple[int, Callable[[], float]] = 0, float

    def keys(self) -> list[str]:
        """Of the tensors in a parameter's state that have its shape."""
        raise NotImplementedError

    @staticmethod
    def ages(states: Sequence[Any]) -> list[float]:
        """Parameters of one age share their numbers."""
        raise NotImplementedError

    def updated(self, parameter: Value, grad: Value, *state: Value) -> Sequence[Value]:
        """The new parameter and state, and maybe a new gradient."""
        raise NotImplementedError

    def number(self, name: str, compute: Callable[[Group], Any]) -> Any:
        if name not in self._numbers:
            group = self._group
            self._numbers[name] = self._outside.number(name, lambda: compute(group()))
        return self._numbers[name]

    def aged(self, name: str, compute: Callable[[Group, float], Any]) -> Any:
        first, age = self._age
        return self.number(f"{name}_{first}", lambda group: compute(group, age()))

    def by_rate(self, name: str, factor: Callable[[Group, float], Any], offset: int = 0) -> Any:
        """`offset + lr * factor`."""
        if self._rate is None:
            return self.aged(
                name, lambda group, age: offset + float(group["lr"]) * factor(group, age)
            )
        product = ARITHMETIC["mul"](self._rate, self.aged(name, factor))
        return ARITHMETIC["add"](product, offset) if offset else product

    def record(self, trained: Sequence[Leaf]) -> Callable[[Sequence[Any], bool], None]:
        """This gives what has to follow a call."""
        outside, optimizer, keys = self._outside, self._optimizer, self.keys()
        parameters: list[Any] = [leaf.held for leaf in trained]
        count = functools.partial(_ages, type(self), optimizer, parameters)
        outside.require(
            functools.partial(_has_keys, optimizer, parameters, keys, type(self) is _Adam),
            "the optimizer's state lacks a part",
        )
        with internals.on_real_tensors():
            ages = count()
        firsts = list(map(ages.index, ages))
        outside.require(lambda: _are_as(count(), firsts), "a count of steps is no number")
        positions = []
        for leaf, first in zip(trained, firsts, strict=True):
            one = functools.partial(_ages, type(self), optimizer, [parameters[first]])
            self._age = first, lambda one=one: one()[0]
            written = [self._leaves.value(leaf), *(self._state(leaf, key) for key in keys)]
            positions.append(range(len(outside.fakes) - len(keys), len(outside.fakes)))
            self._write([*written, self._leaves.grad(leaf)])
        group = self._group if type(self) is _Adam else None
        return functools.partial(_commit, optimizer, group, parameters, keys, positions)

    def _state(self, leaf: Leaf, key: str) -> Tensor:
        """Zeros stand for what the first step would make."""
        optimizer, parameter = self._optimizer, leaf.held
        assert parameter is not None

        def find(otherwise: Callable[[Tensor], Tensor]) -> Tensor:
            found = optimizer().state.get(p := parameter(), _NO_STATE).get(key)
            return otherwise(p) if found is None else found

        fake = self._outside.tensor(key, lambda _: find(torch.zeros_like))
        layout = fake.shape, fake.stride(), fake.dtype, fake.device
        self._outside.require(
            lambda: layout_of(find(lambda p: p)) == layout, "a parameter has gaps in its memory"
        )
        return fake

    def _write(self, tensors: Sequence[Any]) -> None:
        parameter = tensors[0]
        if len({(x.shape, x.dtype, x.device) for x in tensors}) > 1:
            raise Unsupported("a parameter, its gradient and its state differ in their types")
        dtype = torch.promote_types(parameter.dtype, torch.float32)
        olds = [detach(self._outside.recorder.read(x)).to(dtype) for x in tensors]
        given = -olds[-1] if self.options["maximize"] else olds[-1]
        news = self.updated(olds[0], given, *olds[1:-1])
        for fake, old, new in zip(tensors, olds, news, strict=False):
            kept = new if self._skips is None else prim.where(self._skips, old, new)
            self._outside.overwrite(fake, kept)

    def with_decay(self, parameter: Value, grad: Value) -> Value:
        return grad + parameter * self.number("weight_decay", lambda group: group["weight_decay"])


class _Adam(_Update):
    def keys(self) -> list[str]:
        return ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * bool(self.options["amsgrad"])]

    @staticmethod
    def ages(states: Sequence[Any]) -> list[float]:
        counts = [state["step"] for state in states if state]
        # From a device they come all at once, since each read waits for it.
        is_near = all(count.is_cpu for count in counts)
        found = map(Tensor.item, counts) if is_near else iter(torch.stack(counts).tolist())
        return [next(found) if state else 0 for state in states]

    def updated(self, parameter: Value, grad: Value, *state: Value) -> Sequence[Value]:
        options, (mean, square, *peak) = self.options, state
        if options["weight_decay"] != 0 and options["decoupled_weight_decay"]:
            parameter = parameter * self.by_rate("decay", lambda g, _: -g["weight_decay"], 1)
        elif options["weight_decay"] != 0:
            grad = self.with_decay(parameter, grad)
        if options["betas"][0] > 0.5:  # `lerp` starts from the nearer end.
            mean = mean + (grad - mean) * self.number("rest1", lambda g: 1 - g["betas"][0])
        else:
            mean = grad - (grad - mean) * self.number("beta1", lambda g: g["betas"][0])
        square = square * self.number("beta2", lambda g: g["betas"][1])
        square = square + grad * self.number("rest2", lambda g: 1 - g["betas"][1]) * grad
        peak = [prim.maximum(x, square) for x in peak]
        unbias = self.aged("unbias", lambda g, age: (1 - g["betas"][1] ** (age + 1)) ** -0.5)
        spread = prim.sqrt((*peak, square)[0]) * unbias + self.number("eps", lambda g: g["eps"])
        size = self.by_rate("step_size", lambda g, age: 1 / (1 - g["betas"][0] ** (age + 1)))
        return parameter - mean * size / spread, mean, square, *peak


class _SGD(_Update):
    def keys(self) -> list[str]:
        return ["momentum_buffer"] * (self.options["momentum"] != 0)

    @staticmethod
    def ages(states: Sequence[Any]) -> list[float]:
        return [state.get("momentum_buffer") is not None for state in states]

    def updated(self, parameter: Value, grad: Value, *state: Value) -> Sequence[Value]:
        options, new = self.options, []
        if options["weight_decay"] != 0:
            grad = self.with_decay(parameter, grad)
        for buffer in state:
            momentum = self.number("momentum", lambda g: g["momentum"])
            share = self.aged("share", lambda g, age: 1 - g["dampening"] * age)
            new.append(buffer := buffer * momentum + grad * share)
            grad = grad + buffer * momentum if options["nesterov"] else buffer
            is_uncopied = options["weight_decay"] == 0 and not options["maximize"]
            if options["nesterov"] and is_uncopied and self._uses_foreach:
                new.append(grad)  # Eager then adds to `.grad` itself.
        return parameter - grad * self.by_rate("lr", lambda *_: 1), *new

    @functools.cached_property
    def _uses_foreach(self) -> bool:
        return training.uses_foreach(self.options, self.options["params"])


_NO_STATE: dict[str, Any] = {}


def _ages(kind: type[_Update], optimizer: Any, parameters: Sequence[Any]) -> list[float]:
    state = optimizer().state
    return kind.ages([state.get(p(), _NO_STATE) for p in parameters])


def _are_as(ages: Sequence[float], firsts: Sequence[int]) -> bool:
    return all(age == ages[first] for age, first in zip(ages, firsts, strict=True))


def _has_keys(optimizer: Any, parameters: Sequence[Any], keys: Any, is_counted: bool) -> bool:
    states = (optimizer().state.get(p()) for p in parameters) if is_counted else ()
    return all(
        isinstance(state.get("step"), Tensor) and all(key in state for key in keys)
        for state in states
        if state
    )


def _commit(
    optimizer: Any,
    group: Callable[[], Group] | None,
    parameters: Sequence[Any],
    keys: Sequence[str],
    positions: Sequence[range],
    arguments: Sequence[Any],
    is_done: bool,
) -> None:
    """Store the state that a first step has made. With `group`, count the step too."""
    counts = []
    for parameter, own in zip(parameters, positions, strict=True) if keys else ():
        state = optimizer().state[parameter()]
        if state.get(keys[0]) is None:
            if group:
                state["step"] = training.first_count(group(), parameter())
            state.update(zip(keys, (arguments[position] for position in own), strict=True))
        counts += [state["step"]] if group else []
    if counts and is_done:
        training.add_to_each(counts, 1)
