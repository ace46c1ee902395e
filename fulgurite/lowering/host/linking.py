"""Turns a module into an artifact: finds what runs each op, and has the host code printed."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from xdsl.dialects.builtin import IntegerAttr, ModuleOp
from xdsl.dialects.func import FuncOp

from fulgurite.analysis.roles import flattened
from fulgurite.dialects import fusion, mem
from fulgurite.dialects.text import TorchContext
from fulgurite.dialects.torch import autograd, collectives, constants
from fulgurite.ir import calls, foreign, functions, sizes
from fulgurite.ir.op import Op
from fulgurite.lowering.host.arguments import assumptions_of, convention_of, writes_of
from fulgurite.lowering.host.codegen import Probe, write_function
from fulgurite.lowering.host.cuda_graphs import link_replayer
from fulgurite.lowering.host.custom_functions import is_custom_function, link_custom_function
from fulgurite.lowering.host.foreign import link_foreign, require_meanings
from fulgurite.lowering.host.kernels import launcher_like, load_call, load_kernels
from fulgurite.lowering.host.nodes import link_attach, link_replay, link_stages, link_tape
from fulgurite.passes.cuda_graphs import RECORDINGS
from fulgurite.passes.inlining import nested_op
from fulgurite.passes.memory.bufferize import Bufferize, standalone
from fulgurite.passes.rematerialize.gathers import agreements_of
from fulgurite.runtime.artifact import Artifact, Listener
from fulgurite.runtime.collectives import run_blocking
from fulgurite.runtime.cuda_graphs import Replayer
from fulgurite.runtime.derived import Derived
from fulgurite.runtime.functions import Function, call_without_grad
from fulgurite.runtime.host import source_of
from fulgurite.runtime.later import Later, same
from fulgurite.runtime.launchers import Launcher


def build_artifact(module: ModuleOp) -> Artifact:
    """Of a verified module, at any stage of compilation."""
    require_meanings(foreign.unwrapped(module))
    loaded = foreign.wrapped(module)
    if not mem.is_bufferized(loaded) or nested_op(loaded):
        Bufferize().apply(TorchContext(), loaded := loaded.clone())
    linker = Linker(module, loaded, load_kernels(loaded), {}, {}, Listener())
    assumptions = list(map(sizes.format_size, assumptions_of(loaded)))
    main, convention = linker.write_main(), convention_of(loaded)
    agreed = agreements_of(module)
    return Artifact(main, convention, assumptions, linker.on_replay, Later(same, linker), agreed)


class Linker:
    def __init__(
        self,
        module: ModuleOp,
        loaded: ModuleOp,
        launchers: Mapping[Op, Launcher],
        replayers: dict[FuncOp, Replayer],
        sources: dict[str, str],
        on_replay: Listener,
    ) -> None:
        """`loaded` is what runs: a copy, if `module` was not bufferized or has foreign ops."""
        self.module, self.loaded, self.on_replay = module, loaded, on_replay
        self.launchers, self.replayers = launchers, replayers
        # The host code of each function, by its name.
        self.sources = sources
        self._probe: Probe | None = None
        self._repeated: dict[FuncOp, Function] = {}

    def flattened(self) -> "Linker":
        """With an op for each that runs, so that each layer's can be timed and told apart."""
        if not calls.has_repeated(self.loaded):
            return self
        flat, known = flattened(self.loaded), set(self.launchers.values())
        launchers = {op: launcher_like(op, known) for op in fusion.fused_ops(flat)}
        return Linker(self.module, flat, launchers, self.replayers, {}, self.on_replay)

    def write_main(self, probe: Probe | None = None) -> Function:
        """With a probe, the code has stopwatches and no CUDA graph."""
        self._probe = probe
        try:
            return self._write(functions.lookup(self.loaded, "main"))
        finally:
            self._probe = None

    def _write(self, func: FuncOp) -> Any:
        function = write_function(func.body.block, func.sym_name.data, self._link, self._probe)
        self.sources.setdefault(func.sym_name.data, source_of(function))
        return function

    def _write_callee(self, op: Op, func: FuncOp) -> Any:
        function = self._write(func)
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
            return functools.partial(run_blocking, op.operator.impl)  # pyright: ignore
        if op.operator is calls.call:
            if (callee := calls.callee(op, self.loaded)) not in self._repeated:
                self._repeated[callee] = self._write(callee)
            return self._repeated[callee]
        if op.operator not in (autograd.call, autograd.attach, autograd.tape):
            return link_foreign(op) or load_call(op)
        callee = autograd.callee(op, self.loaded)
        if op.operator is autograd.call:
            return functools.partial(call_without_grad, self._write_callee(op, callee))
        if op.operator is autograd.attach and is_custom_function(op, callee):
            return link_custom_function(op, self.loaded, self._write)
        if op.operator is autograd.attach:
            replay = link_replay(op, self.loaded, self._write_for_replay, self.on_replay)
            return link_attach(op, link_stages(op, callee, self._write_callee(op, callee)), replay)
        main = functions.lookup(self.loaded, "main")
        return link_tape(op, {main.args[index] for index in writes_of(main)}, self.loaded)

    def _write_for_replay(self, func: FuncOp) -> Function:
        return write_function(func.body.block, func.sym_name.data, self._link)
