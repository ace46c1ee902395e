"""One Dynamo graph: compiled, or run in eager for a reason that it keeps."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import fx
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fulgurite import torch_internals as internals
from fulgurite.capture import capture, expansions
from fulgurite.capture.locations import location_of_graph
from fulgurite.checking import Checker
from fulgurite.dialects.fusion.ahead import building_ahead
from fulgurite.dialects.text import format_module
from fulgurite.dialects.torch.collectives import communicates
from fulgurite.dialects.torch.library import is_custom
from fulgurite.dialects.torch.random import generator_devices
from fulgurite.frontend import eager
from fulgurite.frontend.binding import ModelBinding
from fulgurite.frontend.fallbacks import Fallbacks, Kind
from fulgurite.frontend.transformed import Around
from fulgurite.ir import functions, remarks, sizes
from fulgurite.ir.binding import bound_to
from fulgurite.ir.errors import PassFailed, UnsoundTrace, Unsupported
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.verifier import verify
from fulgurite.pipelines import name_of, run_pipeline
from fulgurite.pipelines.executable import Executable
from fulgurite.pipelines.registry import BUILT_IN
from fulgurite.runtime.functions import FailedWithoutEffect
from fulgurite.runtime.generators import GeneratorStates
from fulgurite.runtime.timing import timed
from fulgurite.torch_internals import dynamo
from fulgurite.torch_internals.guards import Revisit
from fulgurite.torch_internals.modes import outside_of_transforms


class Restart(Exception):
    """The call failed, as it does in eager, and has changed nothing. The message says how."""


class Graph:
    """Has to be made inside Dynamo's call of the backend, where guards can still be added."""

    def __init__(
        self,
        graph: fx.GraphModule,
        examples: Sequence[Any],
        passes: Sequence[ModulePass],
        fallbacks: Fallbacks,
        *,
        check: bool = False,
        is_lowered: bool = False,
    ) -> None:
        self.passes, self._fallbacks = passes, fallbacks
        self.executable: Executable | None = None
        # Why the whole graph runs in eager, if it does.
        self.eager_reason: str | None = None
        # The line that is the cause of that, or else the graph's first.
        self.place = location_of_graph(graph)
        self.is_unsound = False
        # Whether nothing ran before it, so that its caller can start over.
        self.may_restart = False
        # What Dynamo took for the frame. The frame hook sets it.
        self.dynamo_seconds = 0.0
        self.graph_break = dynamo.graph_break(graph)
        dynamo.guard_signs_of_zeros()
        dynamo.guard_choice_of_attention(graph)
        self.binding = ModelBinding(graph, examples, is_lowered=is_lowered)
        # The caller's transforms, under which it is compiled for each use.
        self.around = Around(graph, examples) if internals.in_transform() else None
        self._attempt(graph, lambda: self._compile(graph, examples, check and not self.around))
        self._traced = eager.faithful_to_eager(graph)

    def _attempt(self, graph: fx.GraphModule, compile: Callable[[], None]) -> None:
        try:
            with (
                timed("graph") as self.timing,
                outside_of_transforms(),
                internals.apart_from_the_caller(),
                bound_to(self.binding),
                building_ahead(),
            ):
                compile()
        except Unsupported as reason:
            self.eager_reason, self.place = str(reason), location_of_graph(graph, reason)
            self.is_unsound = isinstance(reason, UnsoundTrace) or not eager.can_stand_in(graph)
            if not self.is_unsound or self._fallbacks.are_refused:
                self._fallbacks.note(Kind.GRAPH, self.eager_reason, self.place)
        finally:
            self.binding.close(has_failed=self.executable is None)

    def continued(
        self, visit: Revisit, passes: Sequence[ModulePass], fallbacks: Fallbacks, check: bool
    ) -> Self | None:
        """The graph after `passes`, which start with its own. None if it is not for this call."""
        done, new = self._require_module(), copy.copy(self)
        new.binding = ModelBinding(self._traced, visit.examples, is_lowered=True)
        new.passes, new._fallbacks, new.executable = passes, fallbacks, None
        arguments = self._example_arguments(visit.examples)
        # Passes decide by the sizes of the example.
        reads = functions.symbol_sources(functions.lookup(done, "main"))
        hints = {name: ShapeEnv(done)[name] for name in reads if not name.startswith("k")}
        is_alike = all(_read(arguments[reads[x][0]], *reads[x][1:]) == hints[x] for x in hints)
        if not is_alike or not new.binding.has_names_of(self.binding):
            return None
        # A check compares each stage with the captured one, so all passes run again.
        module, count = (self.captured, 0) if check else (done.clone(), len(self.passes))
        expansions.copy_note(done, module)
        new.binding.name_loose_parameters(self._captured)
        if not check:
            new.binding.go_on_from(self.binding)
            remarks.copy_remarks(done, module)
        new._attempt(self._traced, lambda: new._optimize(module, passes[count:], arguments, check))
        _guard_assumptions(visit, module, done)
        return new

    @functools.cached_property
    def _eager(self) -> Callable[..., Any]:
        return internals.written_forward(self._traced)

    def _compile(self, graph: fx.GraphModule, examples: Sequence[Any], check: bool) -> None:
        with timed("capture"):
            captured = (self.around.capture if self.around else capture)(
                graph, examples, self.binding.names
            )
            if self.graph_break or dynamo.follows_a_break():
                ShapeEnv(captured.module).mark_as_part_of_a_call()
            verify(captured.module)
        self.binding.name_loose_parameters(captured.module)
        ops = functions.bodies(captured.module)
        self._bound, self._boxed, self._rng_choice = (
            captured.bound,
            captured.boxed,
            captured.rng_choice,
        )
        self._devices = generator_devices(ops)
        # After a custom op has run, running the graph again would repeat its effects.
        self._can_replay = not any(map(is_custom, ops))
        self._captured = captured.module.clone()
        arguments = self._example_arguments(examples) if check else ()
        passes = self.around.passes_before(self.passes) if self.around else self.passes
        executable = self._optimize(captured.module, passes, arguments, check)
        if self.around:
            self.around.load(captured.module, executable)
        for condition in executable.signature.assumptions:
            # On Dynamo's own symbolic numbers, asking is what installs the guard.
            holds = bool(sizes.evaluate(condition, captured.symbols))
            assert holds, f"the example breaks the assumption {condition}"

    def _optimize(
        self, module: ModuleOp, passes: Sequence[ModulePass], arguments: Sequence[Any], check: bool
    ) -> Executable:
        if check and any(map(communicates, functions.bodies(module))):
            raise ValueError("check=True runs a graph many times, so it cannot have collectives")
        checker = Checker(module, arguments) if check else None
        arity = _arity(self._captured)
        with timed("passes"):
            run_pipeline(module, passes, checker)
        # A check that a pass has added may be what raises, and eager would go on past it.
        if any(is_custom(op) and not op.results for op in functions.bodies(module)):
            self._can_replay = False
        self._has_added = bool(added := len(self.binding.added()))
        if _arity(module) != (arity[0] + added, arity[1]):
            raise PassFailed(
                "a pass has changed what @main takes or returns, so it no longer fits the model; "
                "run such a pass on a parsed module, and call fulgurite.Executable"
            )
        note = functools.partial(self._fallbacks.note, Kind.DERIVED, place=self.place)
        with timed("kernels"):
            self.executable = Executable(module, note)
        return self.executable

    def _example_arguments(self, examples: Sequence[Any]) -> list[Any]:
        arguments = [internals.hint_of(x) if isinstance(x, torch.SymInt) else x for x in examples]
        return [
            x.item() if index in self._boxed else x
            for index, x in enumerate([*arguments, *self._bound])
        ]

    @property
    def captured(self) -> ModuleOp:
        """A copy of the module as it was before any pass."""
        self._require_module()
        return self._captured.clone()

    @property
    def ir(self) -> ModuleOp:
        """A snapshot of the module."""
        return self._require_module().clone()

    @property
    def weights(self) -> dict[str, torch.Tensor]:
        """The parameters and buffers that it takes, by their names in the model."""
        return self.binding.weights

    def _require_module(self) -> ModuleOp:
        if self.executable is None:
            raise ValueError(f"this graph has no IR, since it runs in eager: {self.eager_reason}")
        return self.executable.module

    def __str__(self) -> str:
        if self.executable is None:
            return f"// Runs in eager: {self.eager_reason}\n"
        return format_module(self.executable.module)

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        if self.executable is None:
            return self._eager(*inputs)
        arguments = [*inputs, *self._bound]
        if self._has_added:
            arguments += self.binding.added()
        if not self.around and (reason := _unsound(self.executable, arguments)):
            self._fallbacks.note(Kind.CALL, reason, self.place)
            return self._eager(*inputs)
        for index in self._boxed:
            arguments[index] = arguments[index].item()
        if self._rng_choice is not None:
            self._rng_choice.note()
        states = GeneratorStates(self._devices) if self._devices else None
        try:
            return (self.around or self.executable).run(arguments)
        except FailedWithoutEffect as failure:
            error = failure.__cause__
        assert error is not None
        if self._can_replay and not isinstance(error, torch.OutOfMemoryError):
            self._replay(inputs, states or GeneratorStates(()))
            error.add_note(f"Eager PyTorch ran the same graph without an error: {self._suspect()}.")
        raise error

    def _suspect(self) -> str:
        added = (name_of(step) for step in self.passes if type(step) not in BUILT_IN.values())
        names = " or ".join(map(repr, dict.fromkeys(added)))
        return f"the cause may be the pass {names}" if names else "a bug in Fulgurite"

    def _replay(self, inputs: Sequence[Any], states: GeneratorStates) -> None:
        """Raise eager's own exception, after the writes that come before it in eager."""
        states.restore()
        try:
            with internals.modes_restored():
                self._eager(*inputs)
        except Exception as error:
            if not self.may_restart or self.executable is None or self.executable.writes:
                raise
            states.restore()
            raise Restart(f"an op raised {type(error).__name__}") from None


def _guard_assumptions(visit: Revisit, module: ModuleOp, earlier: ModuleOp) -> None:
    """Dynamo's guards cover only those of the earlier module."""
    known = ShapeEnv(earlier).assumptions
    if not (added := [x for x in ShapeEnv(module).assumptions if x not in known]):
        return
    reads = functions.symbol_sources(functions.lookup(earlier, "main"))
    reads, evaluate = {x: reads[x] for x in sizes.symbols_in(added)}, sizes.evaluator(added)

    def hold(*arguments: Any) -> bool:
        found = zip(reads.items(), arguments, strict=True)
        return all(evaluate({name: _read(x, what, dim) for (name, (_, what, dim)), x in found}))

    text = " and ".join(map(sizes.format_size, added))
    visit.guard([visit.sources[index] for index, _, _ in reads.values()], hold, text)


def _read(argument: Any, what: str, dim: Any) -> Any:
    return argument if what == "value" else getattr(argument, what)(dim)


def _arity(module: ModuleOp) -> tuple[int, int]:
    main = functions.lookup(module, "main")
    return len(main.args), len(functions.returned(main))


def _unsound(executable: Executable, inputs: Sequence[Any]) -> str | None:
    """What Dynamo's guards let through, and the module cannot handle."""
    if internals.in_transform():
        return "it was called under a torch.func transform or forward-mode differentiation"
    if writes := executable.writes:
        if any(
            tracked and eager.writes_to_leaf(inputs[index]) for index, tracked in writes.items()
        ):
            return "it writes to a leaf that requires grad"
        if eager.any_overlap(inputs, writes):
            return "it writes to an input that overlaps another"
    return None
