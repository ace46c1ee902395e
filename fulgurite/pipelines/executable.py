"""A module, ready to be called."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from xdsl.dialects.builtin import IntegerAttr, ModuleOp
from xdsl.dialects.func import FuncOp

from fulgurite import torch_internals as internals
from fulgurite.dialects import fusion, mem
from fulgurite.dialects.text import TorchContext
from fulgurite.dialects.torch import autograd, boundary, collectives, constants
from fulgurite.ir import foreign, functions
from fulgurite.ir.op import Op
from fulgurite.ir.types import has_grad
from fulgurite.lowering.host.arguments import Signature
from fulgurite.lowering.host.codegen import Probe, write_function
from fulgurite.lowering.host.cuda_graphs import link_replayer
from fulgurite.lowering.host.foreign import link_foreign, require_meanings
from fulgurite.lowering.host.kernels import launcher_like, load_call, load_kernels
from fulgurite.lowering.host.nodes import link_attach, link_replay, link_stages, link_tape
from fulgurite.passes.cuda_graphs import RECORDINGS
from fulgurite.passes.inlining import nested_op
from fulgurite.passes.memory.bufferize import Bufferize, standalone
from fulgurite.runtime import links
from fulgurite.runtime.cuda_graphs import Replayer
from fulgurite.runtime.derived import Derived
from fulgurite.runtime.functions import FailedWithoutEffect, Function
from fulgurite.runtime.pool import POOL


class Executable:
    """Loads a verified module, at any stage of compilation.

    Call it with the arguments of @main. It checks them, and returns a list of results.
    """

    def __init__(self, module: ModuleOp, on_replay: Callable[[], None] | None = None) -> None:
        """`on_replay` is called when a backward runs `@reference` in place of compiled code."""
        require_meanings(foreign.unwrapped(module))
        self.module, self._on_replay = module, on_replay or (lambda: None)
        module = foreign.wrapped(module)
        if not mem.is_bufferized(module) or nested_op(module):
            Bufferize().apply(TorchContext(), module := module.clone())
        # What runs: a copy, if the module was not bufferized or has foreign ops.
        self.loaded, self.launchers = module, load_kernels(module)
        main = functions.lookup(module, "main")
        ops = functions.body(main)
        self.signature = Signature(module)
        # The positions of the arguments that it writes to, and whether autograd sees the write.
        self.writes: dict[int, bool] = {
            main.args.index(op.operands[0]): op.argument("tracked")  # pyright: ignore
            for op in ops
            if op.operator is boundary.write_back
        }
        computed = boundary.computation(main)
        self._grad_mode = any(has_grad(type) for op in computed for type in op.result_types)
        modes = [op.literals[0] for op in ops if op.operator is boundary.set_grad_enabled]
        self._final_grad_mode: bool | None = modes[-1] if modes else None
        self.replayers: dict[FuncOp, Replayer] = {}
        self._probe: Probe | None = None
        self._main = write_function(main.body.block, "main", self._link)
        weakref.finalize(self, POOL.release)

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        """Check the arguments against the types and assumptions of the module, and run it."""
        try:
            return self.run(self.signature.checked(arguments))
        except FailedWithoutEffect as failure:
            raise failure.__cause__ or failure from None

    def run(self, arguments: list[Any]) -> Sequence[Any]:
        """Run on arguments that are known to fit. Raises `FailedWithoutEffect` where it can."""
        symbols, grad_mode = self.signature.symbols(arguments), torch.is_grad_enabled()
        internals.SET_GRAD_ENABLED(self._grad_mode)
        try:
            if internals.any_autocast_enabled():
                with internals.without_autocast():  # The casts are ops of the module.
                    results = self._main(symbols, arguments)
            else:
                results = self._main(symbols, arguments)
        finally:
            internals.SET_GRAD_ENABLED(grad_mode)
        if self._final_grad_mode is not None:
            internals.SET_GRAD_ENABLED(self._final_grad_mode)
        return results

    @contextlib.contextmanager
    def measured(self, probe: Probe) -> Iterator[None]:
        # Meanwhile it runs a second copy of its host code, with stopwatches and no CUDA graph.
        plain, self._probe = self._main, probe
        try:
            main = functions.lookup(self.loaded, "main")
            self._main = write_function(main.body.block, "main", self._link, probe)
            yield
        finally:
            self._main, self._probe = plain, None

    def _write_callee(self, op: Op, func: FuncOp) -> Any:
        function = write_function(func.body.block, func.sym_name.data, self._link, self._probe)
        if self._probe or not isinstance(limit := func.attributes.get(RECORDINGS), IntegerAttr):
            return function
        self.replayers[func] = link_replayer(function, op, self.loaded, limit.value.data)
        return self.replayers[func]

    def _link(self, op: Op) -> Callable[..., Sequence[Any]] | None:
        if fusion.is_fused(op):
            return self.launchers.get(op) or launcher_like(op, self.launchers.values())
        if op.operator is constants.derive:
            block = standalone(op.regions[0].clone().block, owns_results=True)
            return Derived(write_function(block, "derive", link_foreign), functions.symbols_of(op))
        if collectives.has_to_block(op):
            return functools.partial(collectives.run_blocking, op.operator)  # pyright: ignore
        if op.operator not in (autograd.call, autograd.attach, autograd.tape):
            return link_foreign(op) or load_call(op)
        callee = autograd.callee(op, self.loaded)
        if op.operator is autograd.call:
            return functools.partial(_call, self._write_callee(op, callee))
        if op.operator is autograd.attach:
            replay = link_replay(op, self.loaded, self._write_for_replay, self._on_replay)
            return link_attach(op, link_stages(op, callee, self._write_callee(op, callee)), replay)
        main = functions.lookup(self.loaded, "main")
        return link_tape(op, {main.args[index] for index in self.writes}, self.loaded)

    def _write_for_replay(self, func: FuncOp) -> Function:
        """Here `torch.with_data` need not copy: no result of it reaches the caller."""

        def link(op: Op) -> Callable[..., Sequence[Any]] | None:
            return _with_data if op.operator is autograd.with_data else self._link(op)

        return write_function(func.body.block, func.sym_name.data, link)


def _with_data(old: torch.Tensor, new: torch.Tensor) -> Sequence[torch.Tensor]:
    return [links.with_data(old, new)]


def _call(function: Function, symbols: Mapping[str, Any], *arguments: Any) -> Sequence[Any]:
    internals.SET_GRAD_ENABLED(False)
    results = function(symbols, list(arguments))
    internals.SET_GRAD_ENABLED(True)
    return results
