"""Compiles a graph that Dynamo has traced."""

import copy
import functools
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, Self

import attrs
import torch
from torch import fx
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.passes import ModulePass

from fulgurite import torch_internals as internals
from fulgurite.capture import expansions
from fulgurite.capture.inputs import bound_tensors
from fulgurite.capture.locations import location_of_graph
from fulgurite.capture.module import Captured, capture
from fulgurite.capture.steps import Step, is_step
from fulgurite.checking import Checker
from fulgurite.dialects.fusion.ahead import building_ahead
from fulgurite.dialects.torch.collectives import communicates, group_of, is_start
from fulgurite.dialects.torch.library import is_custom
from fulgurite.dialects.torch.random import generator_devices
from fulgurite.frontend import eager
from fulgurite.frontend.binding import ModelBinding
from fulgurite.frontend.detours import Detour
from fulgurite.frontend.fallbacks import Fallbacks, Kind
from fulgurite.frontend.graph import Calling, Graph, Restart
from fulgurite.frontend.transformed import Around
from fulgurite.frontend.warm.environment import is_enabled
from fulgurite.frontend.warm.modules import Entry, count_unknown
from fulgurite.ir import functions, remarks, sizes
from fulgurite.ir.binding import bound_to
from fulgurite.ir.builder import CHECKPOINT
from fulgurite.ir.errors import PassFailed, UnsoundTrace, Unsupported
from fulgurite.ir.op import Op
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.verifier import verify
from fulgurite.lowering.host.arguments import convention_of
from fulgurite.lowering.host.linking import build_artifact
from fulgurite.passes.cuda_graphs import CudaGraphs
from fulgurite.passes.rematerialize.gathers import has_repeats
from fulgurite.pipelines import name_of, run_pipeline
from fulgurite.pipelines.registry import BUILT_IN
from fulgurite.runtime import scalars
from fulgurite.runtime.artifact import Artifact
from fulgurite.runtime.generators import GeneratorStates
from fulgurite.runtime.later import Later, same
from fulgurite.runtime.subclasses.cotangents import SeenCotangents
from fulgurite.runtime.timing import timed
from fulgurite.torch_internals import dynamo, sources
from fulgurite.torch_internals.faithful.data_dependence import reads_data, retrace_with_breaks
from fulgurite.torch_internals.faithful.steps.nodes import trace_again_in_parts
from fulgurite.torch_internals.guards import Revisit, guard
from fulgurite.torch_internals.modes import outside_of_transforms

# For the graphs of each Program, by their places and lengths.
_SEEN_COTANGENTS = weakref.WeakKeyDictionary[Fallbacks, dict[Any, SeenCotangents]]()


class TracedGraph(Graph):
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
        binding = ModelBinding(graph, [*examples, *bound_tensors(graph)], is_lowered=is_lowered)
        super().__init__(passes, fallbacks, location_of_graph(graph), binding)
        # Where the cache has its artifact, if that follows from the captured module alone.
        self.artifact_key: str | None = None
        self._groups, self._checkpoints_a_collective = set[str](), False
        self.graph_break = dynamo.graph_break(graph)
        dynamo.guard_signs_of_zeros()
        dynamo.guard_choice_of_attention(graph)
        self.around = Around(graph, examples) if internals.in_transform() else None
        self._attempt(graph, lambda: self._compile(graph, examples, check and not self.around))
        self.traced = eager.faithful_to_eager(graph)

    def _attempt(self, graph: fx.GraphModule, compile: Callable[[], object]) -> None:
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
            if is_step(graph):
                trace_again_in_parts(str(reason))
            if not self._fallbacks.are_refused:
                retrace_with_breaks(at_flow=True)
            self.eager_reason, self.place = str(reason), location_of_graph(graph, reason)
            self.is_unsound = isinstance(reason, UnsoundTrace) or not eager.can_stand_in(graph)
            self.is_unsound |= reads_data()
            if not self.is_unsound or self._fallbacks.are_refused:
                self._fallbacks.note(Kind.GRAPH, self.eager_reason, self.place)
        finally:
            self.binding.close(has_failed=self.artifact is None)

    def continued(
        self, visit: Revisit, passes: Sequence[ModulePass], fallbacks: Fallbacks, check: bool
    ) -> Self | None:
        """The graph after `passes`, which start with its own. None if it is not for this call."""
        assert self.artifact is not None
        if self.calling.exchange or self.calling.subclasses:
            return None
        done, new = self._require_module(), copy.copy(self)
        new.binding = ModelBinding(None, [*visit.examples, *self.calling.bound], is_lowered=True)
        new.passes, new._fallbacks, new.executable = passes, fallbacks, None
        arguments = self._example_arguments(visit.examples)
        # Passes decide by the sizes of the example.
        reads = functions.symbol_sources(functions.lookup(done, "main"))
        hints = {name: ShapeEnv(done)[name] for name in reads if not name.startswith("k")}
        is_alike = all(_read(arguments[reads[x][0]], *reads[x][1:]) == hints[x] for x in hints)
        if not is_alike or new.binding.all_names != self.binding.all_names:
            return None
        # A check compares each stage with the captured one, so all passes run again.
        module, count = (self.captured, 0) if check else (done.clone(), len(self.passes))
        expansions.copy_note(done, module)
        new.binding.name_loose_parameters(_parameter_names(self.before_passes()))
        if not check:
            new.binding.go_on_from(self.binding)
            remarks.copy_remarks(done, module)
        new._attempt(self.traced, lambda: new._optimize(module, passes[count:], arguments, check))
        if new.artifact is not None:
            _guard_assumptions(visit, new.artifact, self.artifact)
        return new

    @functools.cached_property
    def _eager(self) -> Callable[..., Any]:
        return internals.written_forward(self.traced)

    def _compile(self, graph: fx.GraphModule, examples: Sequence[Any], check: bool) -> None:
        with timed("capture"):
            captured = self._capture(graph, examples)
            if self.graph_break or dynamo.follows_a_break():
                ShapeEnv(captured.module).mark_as_part_of_a_call()
            verify(captured.module)
        if step := captured.step:
            self.binding.extend(step.examples)
            _guard_step(graph, step, captured.bound)
        if captured.subclasses and (backward := captured.subclasses.backward):
            self.binding.extend([None] * len(backward.carried))
        # A CUDA graph cannot wait for a number, but those on both sides of a break can be recorded.
        if any(type(x) is CudaGraphs for x in self.passes) and not self._fallbacks.are_refused:
            retrace_with_breaks()
        self.binding.name_loose_parameters(_parameter_names(captured.module))
        ops = functions.bodies(captured.module)
        starts = list(filter(is_start, ops))
        self._groups = set(filter(None, map(group_of, starts)))
        self._checkpoints_a_collective = any(CHECKPOINT in op.attributes for op in starts)
        self.calling = Calling(
            *(captured.bound, captured.boxed, captured.rng_choice, generator_devices(ops)),
            can_replay=not any(map(_shows_a_replay if step else is_custom, ops)),
            exchange=step and step.exchange,
            subclasses=captured.subclasses,
        )
        self.before_passes = Later[Any](same, captured.module.clone())
        arguments = (
            [*self._example_arguments(examples), *(step.examples if step else ())] if check else ()
        )
        passes = self.around.passes_before(self.passes) if self.around else self.passes
        artifact = self._optimize(captured.module, passes, arguments, check)
        if self.around:
            self.around.load(captured.module, artifact)
        for condition in artifact.assumptions:
            # On Dynamo's own symbolic numbers, asking is what installs the guard.
            holds = bool(scalars.evaluate(condition, captured.symbols))
            assert holds, f"the example breaks the assumption {condition}"

    def _capture(self, graph: fx.GraphModule, examples: Sequence[Any]) -> Captured:
        if self.around:
            return self.around.capture(graph, examples, self.binding.names)
        known = _SEEN_COTANGENTS.setdefault(self._fallbacks, {})
        # The same with symbols as without: a rank that guessed anew would run forward again alone.
        made = (x.meta.get("example_value") for x in graph.graph.nodes if x.op != "placeholder")
        length = sum(isinstance(x, torch.Tensor) for x in made)
        seen = known.setdefault((self.place, length), SeenCotangents())
        captured, count = capture(graph, examples, self.binding.names, seen=seen), len(seen)
        if captured.subclasses and captured.subclasses.backward:
            guard(lambda: len(seen) == count, "its backward gets the cotangents it was traced for")
        return captured

    def _optimize(
        self, module: ModuleOp, passes: Sequence[ModulePass], arguments: Sequence[Any], check: bool
    ) -> Artifact:
        if check and any(map(communicates, functions.bodies(module))):
            raise ValueError("check=True runs a graph many times, so it cannot have collectives")
        checker = Checker(module, arguments) if check else None
        # A user's pass may depend on anything, so the cache is asked only about what follows it.
        count, entry, artifact = count_unknown(passes), None, None
        if is_enabled() and not (check or self.around) and (count < len(passes) or not passes):
            if count:
                with timed("passes"):
                    run_pipeline(module, passes[:count])
            with timed("loading"):
                passes, entry = passes[count:], Entry.of(module, passes[count:])
                artifact = entry and entry.load()
        self.skipped = ("passes",) if artifact else ()
        if artifact is None:
            with timed("passes"):
                run_pipeline(module, passes, checker)
        self._inspect(module)
        if artifact is None:
            with timed("kernels"):
                artifact = build_artifact(module)
            if entry is not None:
                with timed("storing"):
                    entry = entry if entry.store(artifact) else None
        self.artifact_key = entry.key if entry and not count else None
        self.take(artifact)
        return artifact

    def _inspect(self, module: ModuleOp) -> None:
        """See what the passes have made of the way in which it is called."""
        (ranks, returned), added = _arity(module), len(self.binding.added())
        if (ranks[: len(ranks) - added], returned) != _arity(self.before_passes()):
            raise PassFailed(
                "a pass has changed what @main takes or returns, so it no longer fits the model; "
                "run such a pass on a parsed module, and call fulgurite.Executable"
            )
        # A check that a pass has added may be what raises, and eager would go on past it.
        has_check = any(is_custom(op) and not op.results for op in functions.bodies(module))
        can_replay = self.calling.can_replay and not has_check
        self.calling = attrs.evolve(self.calling, can_replay=can_replay, has_added=bool(added))

    def _example_arguments(self, examples: Sequence[Any]) -> list[Any]:
        arguments = [internals.hint_of(x) if isinstance(x, torch.SymInt) else x for x in examples]
        arguments += self.calling.bound
        if (convention := self.calling.subclasses) is not None:
            arguments = convention.arguments(arguments, convention_of(self.before_passes()))
        return [x.item() if index in self.calling.boxed else x for index, x in enumerate(arguments)]

    def _in_eager(self, inputs: Sequence[Any], reason: str | None) -> Sequence[Any]:
        if reason is not None:
            self._fallbacks.note(Kind.CALL, reason, self.place)
        self._fallbacks.detours.take(str(reason or self.eager_reason), self.code)
        results = self._eager(*inputs)
        self._fallbacks.detours.confirm()
        return results

    def _again_in_eager(self, inputs: Sequence[Any], reason: str) -> Sequence[Any]:
        self._fallbacks.note(Kind.CALL, reason, self.place)
        Detour(self._groups, reason).confirm()
        return self._eager(*inputs)

    def groups_unlike_eager(self) -> Collection[str]:
        if self.artifact is None or not self.artifact.convention.grad_mode:
            return ()
        # Eager's checkpoint repeats all of its collectives.
        differs = self._checkpoints_a_collective or has_repeats(self.artifact.agreements)
        return self._groups if differs else ()

    def _suspect(self) -> str:
        added = (name_of(step) for step in self.passes if type(step) not in BUILT_IN.values())
        names = " or ".join(map(repr, dict.fromkeys(added)))
        return f"the cause may be the pass {names}" if names else "a bug in Fulgurite"

    def _replay(self, inputs: Sequence[Any], states: GeneratorStates, error: BaseException) -> None:
        states.restore()
        note = f"Eager PyTorch ran the same graph without an error: {self._suspect()}."
        has_effects = self.calling.exchange or not self.artifact or self.artifact.convention.writes
        if has_effects and self._may_go_on_in_eager:  # Eager can run it only once.
            error.add_note(note)
            raise Restart("an op raised an error", error) from None
        try:
            with internals.modes_restored():
                self._eager(*inputs)
        except Exception as eagers:
            if isinstance(error, KeyError) and isinstance(eagers.__cause__, KeyError):
                raise error from None  # FX, which runs a Function's backward, changes that class.
            if has_effects or not self.may_restart:
                raise
            states.restore()
            raise Restart(f"an op raised {type(eagers).__name__}") from None
        error.add_note(note)


def _shows_a_replay(op: Op) -> bool:
    """Only a replay leaves a step's gradients as eager does, so an op is taken at its schema."""
    return communicates(op) or (is_custom(op) and not op.results)


def _parameter_names(module: ModuleOp) -> dict[int, str]:
    stated = functions.argument_attributes(functions.lookup(module, "main"))
    names = (attributes.get(functions.PARAMETER) for attributes in stated)
    return {index: x.data for index, x in enumerate(names) if isinstance(x, StringAttr)}


def _guard_step(graph: fx.GraphModule, step: Step, bound: Sequence[torch.Tensor]) -> None:
    guard(step.holds, "the optimizer, its state and the scaler are of the same kind")
    found = sources.of_inputs(graph)
    for position, holds in step.conditions.items():
        if position < len(found):
            text = f"{found[position].name} has the same optimizer, hooks and kind of .grad"
            sources.guard_source(found[position], holds, text)
        else:
            held = weakref.ref(bound[position - len(found)])
            guard(lambda f=holds, x=held: x() is not None and f(x()), "a held tensor has its .grad")  # pyright: ignore


def _guard_assumptions(visit: Revisit, artifact: Artifact, earlier: Artifact) -> None:
    """Dynamo's guards cover only those of the earlier artifact."""
    if not (added := [x for x in artifact.assumptions if x not in earlier.assumptions]):
        return
    text = " and ".join(added)
    known, evaluate = earlier.convention.symbol_sources, scalars.evaluator(text)
    reads = {name: known[name] for name in sizes.SYMBOL_NAME.findall(text) if name in known}

    def hold(*arguments: Any) -> bool:
        found = zip(reads.items(), arguments, strict=True)
        return bool(evaluate({name: _read(x, what, dim) for (name, (_, what, dim)), x in found}))

    visit.guard([visit.sources[index] for index, _, _ in reads.values()], hold, text)


def _read(argument: Any, what: str, dim: Any) -> Any:
    return argument if what == "value" else getattr(argument, what)(dim)


def _arity(module: ModuleOp) -> tuple[list[int], int]:
    """The rank of each argument, and the number of results."""
    main = functions.lookup(module, "main")
    return [len(getattr(x.type, "shape", ())) for x in main.args], len(functions.returned(main))
