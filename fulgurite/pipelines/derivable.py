"""A pure function, whose transforms are derived and compiled when a call first needs them."""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from fulgurite import torch_internals as internals
from fulgurite.analysis.aliasing import memory_of
from fulgurite.dialects.torch import autograd, boundary, outlining
from fulgurite.ir import functions, layouts, sizes
from fulgurite.ir.builder import Builder
from fulgurite.ir.errors import InvalidIR, PassFailed, Unsupported
from fulgurite.ir.layouts import Strides
from fulgurite.ir.literals import LiteralAttr
from fulgurite.ir.nodes import set_arguments
from fulgurite.ir.op import Effect, Op, producer
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.types import SCALAR_DTYPES, has_grad, scalar_type
from fulgurite.ir.value import Value
from fulgurite.lowering.host.codegen import write_function
from fulgurite.lowering.host.custom_functions import link_custom_function
from fulgurite.lowering.host.foreign import link_foreign
from fulgurite.passes import Default
from fulgurite.passes.autodiff import pullbacks
from fulgurite.passes.autodiff.partition import copy_forward
from fulgurite.passes.autodiff.slicing import extract
from fulgurite.passes.expansion import expand_for_gradients
from fulgurite.passes.memory.bufferize import standalone
from fulgurite.passes.memory.copies import copy_returned
from fulgurite.passes.transforms.jvp import with_tangents
from fulgurite.passes.transforms.vmap import Randomness, with_batches
from fulgurite.pipelines import run_pipeline
from fulgurite.pipelines.executable import Executable
from fulgurite.runtime.artifact import Listener
from fulgurite.runtime.functions import FailedWithoutEffect, Function
from fulgurite.runtime.garbage import collecting_rarely
from fulgurite.runtime.transforms import (
    Positions,
    Pullback,
    Pushforward,
    Split,
    Symbols,
    Transformed,
)
from fulgurite.torch_internals import levels
from fulgurite.torch_internals.modes import outside_of_transforms

T = TypeVar("T")
# How often one transform is derived for other sizes, and one function compiled for other strides.
_MAX_VARIANTS = 32
# A gradient rule may be missing or wrong, which must show only if the gradient is asked for.
_NO_GRADIENT = (Unsupported, PassFailed, InvalidIR)
_lock = threading.RLock()


class Origin(NamedTuple):
    """What a function shares with all that are derived from it."""

    target: str
    listener: Listener


class _Compiled(NamedTuple):
    # None if the function only hands on its arguments.
    executable: Executable | None
    # For each result, its position among the executable's arguments and then its results.
    results: Positions


class Derivable:
    """A `Transformable`. Its @main is a flat function before `autodiff`, with no epilogue.

    An argument has `grad` if any level may differentiate by it. Sizes come from the caller.
    """

    def __init__(
        self,
        module: ModuleOp,
        origin: Origin,
        visible: Mapping[int, Strides | None] | None = None,
        *,
        is_pullback: bool = False,
    ) -> None:
        """The `visible` results get memory of their own, and those strides."""
        self._module, self._origin, self._visible = module, origin, visible or {}
        self._main, self.is_pullback = functions.lookup(module, "main"), is_pullback
        self.differentiable = tuple(x.index for x in self._main.args if has_grad(x.type))
        self._effect = max((op.effect for op in functions.body(self._main)), default=Effect.NONE)
        self._variants: dict[Hashable, list[tuple[Callable[[Symbols], Any], Any]]] = {}
        self._first_sizes: dict[Hashable, int] = {}
        self._layouts: set[Hashable] = set()

    def derived(
        self,
        key: Hashable,
        symbols: Symbols,
        make: Callable[[ModuleOp], T],
        refusals: tuple[type[Exception], ...] = (Unsupported, PassFailed),
    ) -> T | str:
        """What `make` gives for a copy of the module, kept for the sizes that it holds for."""
        for holds, result in (variants := self._variants.setdefault(key, [])):
            if all(holds(symbols)):
                return result
        if len(variants) >= _MAX_VARIANTS:
            return f"it has been compiled {_MAX_VARIANTS} times, which is the limit"
        with _compiling():
            ShapeEnv(module := self._module.clone()).set_hints(symbols)
            try:
                result = make(module)
            except refusals as error:
                result = str(error)
        known = ShapeEnv(self._module).assumptions
        added = [x for x in ShapeEnv(module).assumptions if x not in known]
        variants.append((sizes.evaluator(added), result))
        return result

    def like(self, module: ModuleOp, visible: Mapping[int, Strides | None]) -> "Derivable":
        return Derivable(module, self._origin, visible, is_pullback=self.is_pullback)

    def vmap(
        self, symbols: Symbols, dims: tuple[int | None, ...], size: int, randomness: Randomness
    ) -> Transformed | str:
        if self._effect is Effect.NONE and all(dim is None for dim in dims):
            return Transformed(self, ())
        # As in Dynamo, a size becomes a symbol once it has changed.
        varies = self._first_sizes.setdefault(dims, size) != size and size > 1
        name = next(f"s{n}" for n in range(len(symbols) + 1) if f"s{n}" not in symbols)
        added = {name: size} if varies else {}
        extent = sizes.symbol(name) if varies else size

        def make(module: ModuleOp) -> Transformed:
            main = functions.lookup(module, "main")
            mapped, batched = with_batches(module, main, dims, extent, randomness)
            # A gradient that reads a result has to read the very tensor that the caller hooks.
            for op in functions.body(mapped):
                if op.operator is boundary.result:
                    functions.replace_op(op, op.operands)
            visible = dict(self._visible)
            for index, strides in visible.items():
                if index in batched and strides is not None:
                    shape = Value(functions.returned(main)[index]).shape
                    step = 1 if 0 in shape else layouts.last_offset(shape, strides) + 1
                    visible[index] = step, *strides
            functions.replace_main(module, mapped)
            return Transformed(self.like(module, visible), tuple(batched))

        found = self.derived(("vmap", dims, extent, randomness), {**symbols, **added}, make)
        return found if isinstance(found, str) else found._replace(symbols=added)

    def jvp(self, symbols: Symbols, wrt: Positions) -> Transformed | str:
        def make(module: ModuleOp) -> Transformed:
            main = functions.lookup(module, "main")
            pushed, positions = with_tangents(module, main, wrt)
            pairs = enumerate(positions, len(functions.returned(main)))
            tangents = {index: self._visible[at] for index, at in pairs if at in self._visible}
            functions.replace_main(module, pushed)
            return Transformed(self.like(module, {**self._visible, **tangents}), tuple(positions))

        return self.derived(("jvp", wrt), symbols, make)

    def pushforward(self, symbols: Symbols, wrt: Positions) -> Pushforward | str:
        def make(module: ModuleOp) -> Pushforward:
            main = functions.lookup(module, "main")
            count, (pushed, positions) = (
                len(functions.returned(main)),
                with_tangents(module, main, wrt),
            )
            results = functions.returned(functions.replace_main(module, pushed))
            values = list(enumerate((*pushed.args, *results[:count])))
            known = {x: index for index, x in reversed(values)}
            block, taken = extract(pushed.body.block, results[count:], known.__contains__)
            if any(op.effect is Effect.RANDOM for op in functions.ops_of(block)):
                raise Unsupported("its tangents would repeat a random op")
            functions.replace_main(module, block)
            visible = {
                n: self._visible[at] for n, at in enumerate(positions) if at in self._visible
            }
            reads = tuple(known[x] for x in taken)
            return Pushforward(self.like(module, visible), reads, tuple(positions))

        return self.derived(("pushforward", wrt), symbols, make)

    def split(
        self, symbols: Symbols, wrt: Positions, *, saves: bool = True, create_graph: bool = True
    ) -> Split | str:
        saves = saves or self._effect is not Effect.NONE

        def make(module: ModuleOp) -> Split:
            expand_for_gradients(module)
            main = functions.lookup(module, "main")
            count, residuals = len(functions.returned(main)), tuple(range(len(main.args)))
            if saves:
                residuals = pullbacks.return_residuals(module, wrt, create_graph=create_graph)
            forward, varying = (
                self.like(module, self._visible),
                pullbacks.varying_results(main, wrt),
            )
            visible = () if self.is_pullback else tuple(self._visible)
            return Split(wrt, forward, count, varying, residuals, not saves, create_graph, visible)

        return self.derived(("split", wrt, saves, create_graph), symbols, make, _NO_GRADIENT)

    def pullback(
        self, symbols: Symbols, split: Split, given: Positions, wanted: Positions
    ) -> Pullback | str:
        def make(module: ModuleOp) -> Pullback:
            reads, inputs = pullbacks.to_pullback(
                module, split.residuals, given, wanted, create_graph=split.create_graph
            )
            # Autograd may adopt a gradient as a leaf's own.
            visible = dict.fromkeys(range(len(inputs)))
            function = Derivable(module, self._origin, visible, is_pullback=True)
            return Pullback(function, reads, inputs)

        return self.derived(("pullback", given, wanted), symbols, make, _NO_GRADIENT)

    def interpret(self, symbols: Symbols, arguments: Sequence[Any], reason: str) -> list[Any]:
        self._origin.listener(reason)
        return list(self._op_by_op(symbols, list(arguments)))

    @functools.cached_property
    def _op_by_op(self) -> Function:
        module = self._module.clone()

        def link(op: Op) -> Any:
            is_attach = op.operator is autograd.attach
            return link_custom_function(op, module, write) if is_attach else link_foreign(op)

        @functools.cache
        def write(func: FuncOp) -> Function:
            return write_function(standalone(func.body.block), "derived", link)

        with _compiling():
            return write(functions.lookup(module, "main"))

    @functools.cached_property
    def _read(self) -> list[int]:
        """The arguments whose values count. Others only stand for a history."""
        block = without_gradients(self._module.clone()).body.block
        return [x.index for x in block.args if x.first_use is not None]

    def run(self, symbols: Symbols, arguments: Sequence[Any]) -> list[Any]:
        given = [arguments[index] for index in self._read]
        for index, x in enumerate(given):
            if isinstance(x, Tensor):
                given[index] = x = x.detach()
                if internals.has_plain_storage(x):
                    continue
                if type(x) is not Tensor:
                    with torch.no_grad():
                        return self.interpret(symbols, arguments, "it got a subclass of Tensor")
                # Its values are not in memory as they are, as with a lazy conjugate.
                given[index] = x.clone() if x.layout is torch.strided else x.to_dense()
        is_full = len(self._layouts) >= _MAX_VARIANTS
        layout = _layout_of(given, is_static=not symbols)
        if is_full and layout not in self._layouts:
            given = [x.contiguous() if isinstance(x, Tensor) else x for x in given]
            layout = _layout_of(given, is_static=not symbols)
        self._layouts.add(layout)
        compiled = self.derived(layout, symbols, lambda m: self._compile(m, symbols, layout))
        if isinstance(compiled, str):
            with torch.no_grad():
                return self.interpret(symbols, _replaced(arguments, self._read, given), compiled)
        if compiled.executable is not None:
            try:
                given += compiled.executable.run([*given, *symbols.values()])
            except FailedWithoutEffect as failure:
                raise failure.__cause__ or failure from None
        return [given[index] for index in compiled.results]

    def _compile(self, module: ModuleOp, symbols: Symbols, layout: Sequence[Any]) -> _Compiled:
        main = without_gradients(module)
        block, results = main.body.block, list(functions.returned(main))
        set_arguments(block, [arg for arg in main.args if arg.first_use is not None])
        with Builder(module, functions.terminator(block)):
            for index, strides in self._visible.items():
                results[index] = boundary.result(Value(results[index]), strides).ssa
        values: dict[SSAValue, None] = dict.fromkeys((*main.args, *results))
        positions = {x: index for index, x in enumerate(values)}
        returned = list(values)[len(main.args) :]
        if not returned and self._effect is Effect.NONE:
            return _Compiled(None, tuple(positions[y] for y in results))
        stated: list[Any] = []
        for arg, kind in zip(main.args, layout, strict=True):
            if kind is not None and symbols:
                kind = layouts.dense_strides(Value(arg).shape, kind)
            stated.append({} if kind is None else {layouts.STRIDES: LiteralAttr.of(kind)})
        for name, value in symbols.items():
            block.insert_arg(scalar_type(SCALAR_DTYPES[type(value)], static=False), len(main.args))
            stated.append({functions.SYMBOL: StringAttr(name)})
        functions.set_returned(main, returned)
        functions.set_argument_attributes(main, stated)
        outlining.erase_unused_functions(module)
        tensors = ((at, y) for at, y in enumerate(returned) if Value(y).is_tensor)
        computed = [at for at, y in tensors if producer(functions.storage_root(y))]
        run_pipeline(module, Default(self._origin.target))
        # Folded to an argument, a residual would change if the caller overwrote that.
        end = functions.terminator(block := functions.lookup(module, "main").body.block)
        copy_returned(
            block, [at for at in computed if not producer(memory_of(end.operands[at]))], end
        )
        self._origin.listener.derived.append(executable := Executable(module))
        return _Compiled(executable, tuple(positions[y] for y in results))


def without_gradients(module: ModuleOp) -> FuncOp:
    old = functions.lookup(module, "main")
    block, _ = copy_forward(old, functions.body(old), functions.returned(old))
    main = functions.replace_main(module, block)
    functions.erase_dead_ops(block)
    return main


def _layout_of(arguments: list[Any], *, is_static: bool) -> tuple[Any, ...]:
    """The strides of each tensor, or where sizes vary, the order of its dimensions.

    A tensor that is dense in no order is then replaced by a copy.
    """
    found: list[Any] = []
    for index, x in enumerate(arguments):
        if not isinstance(x, Tensor) or x.is_contiguous():
            found.append(None)
        elif is_static:
            found.append(x.stride())
        elif x.permute(order := sorted(range(x.ndim), key=lambda d: -x.stride(d))).is_contiguous():
            found.append(tuple(order))
        else:
            arguments[index] = x.contiguous()
            found.append(None)
    return tuple(found)


def _replaced(values: Sequence[Any], positions: Sequence[int], new: Sequence[Any]) -> list[Any]:
    given = dict(zip(positions, new, strict=True))
    return [given.get(index, x) for index, x in enumerate(values)]


@contextlib.contextmanager
def _compiling() -> Iterator[None]:
    """The first call may come from anywhere, such as from a backward under `vmap`."""
    with (
        _lock,
        collecting_rarely(),
        internals.without_dispatch_modes(),
        levels.without_function_modes(),
        outside_of_transforms(),
        internals.autograd_available(),
        levels.forward_mode_available(),
        internals.apart_from_the_caller(),
    ):
        yield
