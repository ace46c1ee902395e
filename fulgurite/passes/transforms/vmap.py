"""Vectorization over a batch, from function to function."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, NoneType
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, BlockArgument
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from fulgurite.dialects import prim
from fulgurite.dialects.torch import autograd, batching, boundary, flow
from fulgurite.dialects.torch.aten import Aten, aten, view
from fulgurite.dialects.torch.custom.definitions import Defined
from fulgurite.ir import calls, functions, layouts, sizes
from fulgurite.ir.builder import Builder, current_builder, shape_env
from fulgurite.ir.errors import InvalidIR, PassFailed, Unsupported
from fulgurite.ir.literals import LiteralAttr
from fulgurite.ir.op import Effect, Op, location_of, producer
from fulgurite.ir.operator import GRADIENTS, Rule
from fulgurite.ir.rules import call_rule
from fulgurite.ir.sizes import Size
from fulgurite.ir.transforms import BATCHING, Batch
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Value, is_tensor
from fulgurite.passes.autodiff.inner import as_stated
from fulgurite.passes.flow.transforms import batch_through
from fulgurite.passes.transforms import rewriting
from fulgurite.passes.transforms.recording import Recordings, can_batch
from fulgurite.passes.transforms.sketches import specialized
from fulgurite.runtime.functions import flatten

Randomness = Literal["error", "same", "different"]


@dataclass(frozen=True)
class Vmap(ModulePass):
    """Replace @main by a function that computes it for a batch of arguments at once.

    `in_dims` says for each argument which dimension the batch is, or `none` if all examples share
    the argument. By default it is the first of each tensor. The results have the batch first.
    `size` is a number, or a symbol such as `s0`; by default, a new symbol. With `randomness`, the
    examples draw the `same` or `different` numbers; by default a random op is an `error`.
    """

    name = "vmap"

    in_dims: tuple[int | None, ...] | None = None
    size: int | str | None = None
    randomness: Randomness = "error"

    def __post_init__(self) -> None:
        is_symbol = isinstance(self.size, str) and self.size.startswith("s")
        is_symbol = is_symbol and sizes.SYMBOL_NAME.fullmatch(str(self.size))
        if not (self.size is None or is_symbol or (type(self.size) is int and self.size >= 0)):
            raise ValueError(f"the size of vmap is a number or a symbol like s0, got {self.size!r}")

    def __str__(self) -> str:
        """As in a pipeline. xDSL cannot write None inside of a tuple."""
        dims = ",".join(map(str, self.in_dims or [None]))
        return f"vmap{{in-dims={dims} size={self.size} randomness={self.randomness}}}".lower()

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        main, size = functions.lookup(op, "main"), self.size
        if size is None:
            taken = functions.symbols_of(op) | functions.symbol_sources(main).keys()
            size = next(name for n in itertools.count() if (name := f"s{n}") not in taken)
        in_dims = self.in_dims or [0 if Value(x).is_tensor else None for x in main.args]
        size = sizes.symbol(size) if isinstance(size, str) else size
        rewriting.replace_main(op, vmap(op, main, in_dims, size, self.randomness))


def vmap(
    module: ModuleOp,
    func: FuncOp,
    in_dims: Sequence[int | None],
    size: Size,
    randomness: Randomness = "error",
) -> FuncOp:
    """Add the function that `Vmap` describes to the module."""
    return _transform(module, func, in_dims, size, randomness, repeats=True)[0]


def with_batches(
    module: ModuleOp,
    func: FuncOp,
    in_dims: Sequence[int | None],
    size: Size,
    randomness: Randomness = "error",
) -> tuple[FuncOp, list[int]]:
    """Like `vmap`, but a result that all examples share is not repeated. Also the other results."""
    return _transform(module, func, in_dims, size, randomness, repeats=False)


def _transform(
    module: ModuleOp,
    func: FuncOp,
    in_dims: Sequence[int | None],
    size: Size,
    randomness: Randomness,
    *,
    repeats: bool,
) -> tuple[FuncOp, list[int]]:
    _check_dims(func, in_dims)
    with rewriting.copy_of(module, func, "vmap") as new:
        rewriting.flatten_ops(module, new, "vmap", _expansion_of)
        block, ops, stated = new.body.block, functions.body(new), functions.argument_attributes(new)
        batch = Batch(size, batching.repeated)
        assert block.first_op is not None
        with Builder(module, block.first_op):
            for index, dim in enumerate(in_dims):
                if dim is not None:
                    x, stated[index] = _with_batch(block.args[index], stated[index], dim, size)
                    batch.members.add(x)
        functions.set_argument_attributes(new, stated)
        batcher = Batcher(batch, randomness)
        for op in ops:
            with rewriting.blaming("vmap", op), Builder.before(op):
                batcher.rewrite(op)
        end = functions.terminator(block)
        results = list(map(Value, end.operands))
        given = [y.is_tensor if repeats else y in batch for y in results]
        with Builder(module, end):
            for index, y in enumerate(results):
                if given[index] and not (y in batch and _is_visible(y)):
                    end.operands[index] = boundary.result(batch.of(y)).ssa
    return new, [index for index, is_given in enumerate(given) if is_given]


def _is_visible(y: Value) -> bool:
    return (op := producer(y)) is None or op.operator is boundary.result


def _check_dims(func: FuncOp, in_dims: Sequence[int | None]) -> None:
    problem = None
    if len(in_dims) != len(func.args):
        problem = f"needs one of in-dims for each of {len(func.args)} arguments, got {len(in_dims)}"
    elif all(dim is None for dim in in_dims):
        problem = "needs an argument that has the batch"
    for x, dim in zip(map(Value, func.args), in_dims, strict=False):
        if dim is not None and not (x.is_tensor and -x.ndim - 1 <= dim <= x.ndim):
            problem = problem or f"cannot make the batch dimension {dim} of a {x}"
    if problem:
        raise PassFailed(f"vmap {problem}", location_of(func))


def _with_batch(
    argument: BlockArgument, stated: dict[str, Attribute], dim: int, size: Size
) -> tuple[Value, dict[str, Attribute]]:
    """Give an argument the batch. Returns what its users get, and what it then states."""
    one = Value(argument).type
    dim %= len(one.shape) + 1

    def inserted(items: Sequence[Any], item: Any) -> tuple[Any, ...]:
        return (*items[:dim], item, *items[dim:])

    type = one.replace(shape=inserted(one.shape, size))
    whole = first = Value(Rewriter.replace_value_with_new_type(argument, type))
    if dim:
        uses, order = list(whole.ssa.uses), [dim, *(d for d in range(whole.ndim) if d != dim)]
        moved = one.replace(shape=(size, *one.shape))
        (first,) = aten("permute").emit([whole, order], [moved]).values
        for use in uses:
            use.operation.operands[use.index] = first.ssa
    # It is no longer the model's weight, but its strides may give a symbol its value.
    if (strides := layouts.stated(stated.get(layouts.STRIDES))) is None:
        return first, {}
    step = sizes.normalize(layouts.last_offset(one.shape, strides) + 1)
    return first, {layouts.STRIDES: LiteralAttr.of(inserted(strides, step))}


def _expansion_of(op: Op) -> Rule | None:
    """An expansion would lose the op's gradient rule."""
    if not isinstance(op.operator, Defined) or op.operator in BATCHING:
        return None
    has_own_gradient = op.name in GRADIENTS and any(y.grad for y in op.values)
    return None if has_own_gradient else op.operator.expansion


class Batcher:
    """It goes in order, so an op's operands have the batch already, and its results do not."""

    def __init__(self, batch: Batch, randomness: Randomness) -> None:
        self._batch, self._recordings = batch, Recordings()
        self._randomness: Randomness = randomness

    def rewrite(self, op: Op) -> None:
        is_random = flow.holds_random_ops(op) if flow.is_flow(op) else op.effect is Effect.RANDOM
        if is_random and self._randomness == "error":
            raise Unsupported("it is random; choose randomness=same or randomness=different")
        differs = is_random and self._randomness == "different"
        if not differs and not any(Value(x) in self._batch for x in op.operands):
            return
        if flow.is_flow(op):
            inside = functools.partial(with_batches, randomness=self._randomness)
            return functions.replace_op(op, [y.ssa for y in batch_through(op, self._batch, inside)])
        for y in op.results:
            if not isinstance(y.type, TensorType | NoneType):
                raise Unsupported(f"it gives a {y.type}, which cannot differ between examples")
        attempts = (method(op) for method in (self._by_rule, self._by_recording, self._by_loop))
        found = next(found for found in attempts if found is not NotImplemented)
        for y, new in zip(op.values, found, strict=True):
            if _is_wanted(y):
                new = self._fit(new, y)
                self._batch.members.add(new)
                y.ssa.replace_all_uses_with(new.ssa)
        assert op.parent is not None
        op.parent.erase_op(op)

    def without_a_loop(self, op: Op) -> Value | None:
        """The one result of a pure ATen op, with the batch. The op stays."""
        assert isinstance(op.operator, Aten)
        found = self._by_rule(op)
        if found is NotImplemented and can_batch(op.operator):
            found = self._recordings.batched(op, self._batch, (True,), "different")
        return None if found is NotImplemented else self._fit(found[0], op.values[0])

    def _fit(self, value: Any, y: Value) -> Value:
        type = y.type.replace(shape=(self._batch.size, *y.shape))
        fits = is_tensor(value) and value.type.data[1:3] == type.data[1:3]
        fits = fits and value.ndim == len(type.shape)
        if not fits or not all(map(shape_env().equal, value.shape, type.shape)):
            raise InvalidIR(f"its batching rule gives {value!r}, not {type}")
        return view(as_stated(value, y), type.shape)

    def _by_rule(self, op: Op) -> Any:
        if op.operator is autograd.attach:
            return self._attach(op)
        if rule := rewriting.rule_in(BATCHING, op):
            found = call_rule(rule, "its batching rule", self._batch, *op.arguments)
        elif prim.kind_of(op) is prim.Kind.POINTWISE:
            found = op.operator(*self._batch.of(op.arguments))
        else:
            found = batching.pointwise(self._batch, op)
        if found is not NotImplemented and len(found := flatten(found)) != len(op.results):
            raise InvalidIR(f"its batching rule needs {len(op.results)} values, got {len(found)}")
        return found

    def _attach(self, op: Op) -> Sequence[Value]:
        """An input that the examples share is repeated, whose gradient then sums theirs."""
        module, named = (
            current_builder().module,
            dict(zip(op.operator.positions, op.arguments, strict=True)),
        )
        saved = [0 if x in self._batch else None for x in named["saved"]]
        for name in ("backward", "vjp"):
            if named[name] is not None:
                func = functions.lookup(module, named[name].name)
                in_dims = [*saved, *[0] * (len(func.args) - len(saved))]
                new = vmap(module, func, in_dims, self._batch.size, self._randomness)
                if mark := func.attributes.get(autograd.ONCE_DIFFERENTIABLE):
                    new.attributes[autograd.ONCE_DIFFERENTIABLE] = mark
                named[name] = calls.reference_to(new)
        outputs, inputs = self._batch.of((named["outputs"], named["inputs"]))
        arguments = list((named | {"outputs": outputs, "inputs": inputs}).values())
        return autograd.attach.emit(arguments, [y.type.replace(grad=True) for y in outputs]).values

    def _by_recording(self, op: Op) -> Any:
        operator = op.operator
        if not isinstance(operator, Aten) or not can_batch(operator):
            return NotImplemented
        # What an op writes to is a copy, which can as well have the batch.
        written = flatten([op.arguments[index] for index in operator.written])
        for index, x in enumerate(map(Value, op.operands)):
            if x in written:
                self._batch.members.add(x := self._batch.of(x))
                op.operands[index] = x.ssa
        wanted = tuple(map(_is_wanted, op.values))
        if not any(wanted):
            return NotImplemented
        # Attention counts as random to PyTorch, even where it drops nothing.
        randomness = "different" if op.effect is Effect.NONE else self._randomness
        return self._recordings.batched(op, self._batch, wanted, randomness)

    def _by_loop(self, op: Op) -> list[Value | None]:
        if op.effect is Effect.RANDOM and self._randomness == "same":
            raise Unsupported("it has no batching rule, and a loop would draw different numbers")
        if not (count := specialized(self._batch.size)):
            raise Unsupported("it has no batching rule, and the batch is empty")

        def examples(x: Value) -> Sequence[Value]:
            if x not in self._batch:
                return [x] * count
            x = view(x, (count, *x.shape[1:]))
            return (
                aten("unbind.int").emit([x, 0], [x.type.replace(shape=x.shape[1:])] * count).values
            )

        def stacked(parts: Sequence[Value]) -> Value:
            type = parts[0].type.replace(shape=(count, *parts[0].shape))
            return aten("stack").emit([parts, 0], [type]).values[0]

        operands = [examples(Value(x)) for x in op.operands]
        copies = [op.clone() for _ in range(count)]
        for index, copy in enumerate(copies):
            copy.operands = [x[index].ssa for x in operands]
            current_builder().insert(copy)
        results = zip(op.values, zip(*(copy.values for copy in copies), strict=True), strict=True)
        return [stacked(parts) if _is_wanted(y) else None for y, parts in results]


def _is_wanted(y: Value) -> bool:
    return y.is_tensor and y.ssa.first_use is not None
