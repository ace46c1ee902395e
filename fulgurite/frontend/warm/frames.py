"""Skips Dynamo, for a call whose frame an earlier process has traced into one graph."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from torch import nn

from fulgurite import torch_internals as internals
from fulgurite.frontend.binding import CALL, ModelBinding
from fulgurite.frontend.fallbacks import Kind
from fulgurite.frontend.frame_hook import FrameHook
from fulgurite.frontend.graph import Calling, Graph, Restart
from fulgurite.frontend.pipeline import key_of
from fulgurite.frontend.warm.entries import load_artifact
from fulgurite.frontend.warm.environment import LOG, environment_key, is_enabled
from fulgurite.ir.errors import Location
from fulgurite.runtime import cache, pickling
from fulgurite.runtime.generators import GeneratorStates
from fulgurite.runtime.timing import timed
from fulgurite.torch_internals import guards, settings, traces
from fulgurite.torch_internals.fingerprints import NotStorable
from fulgurite.torch_internals.frames import helpers, watching
from fulgurite.torch_internals.frames.stored import Changed, StoredFrame, history_of

# How many traces are kept of calls that only their guards tell apart.
_SLOTS = 6
_SKIPPED = "Dynamo", "passes"


class _Record(NamedTuple):
    frame: StoredFrame
    artifact_key: str
    calling: Calling
    place: Location | None
    # See `ModelBinding`.
    names: object
    loose_names: dict[int, str]


class RestoredGraph(Graph):
    """It has no Dynamo graph to run in eager. Nothing runs before it, so the call starts over."""

    def _in_eager(self, inputs: Sequence[Any], reason: str | None) -> NoReturn:
        assert reason is not None
        if self._fallbacks.are_refused:
            self._fallbacks.note(Kind.CALL, reason, self.place)
        raise Restart(reason)

    def _replay(self, inputs: Sequence[Any], states: GeneratorStates, error: BaseException) -> None:
        states.restore()
        error.add_note("Eager PyTorch ran the same call without an error: a bug in Fulgurite.")
        raise Restart(f"an op raised {type(error).__name__}", error) from None


class WarmFrames:
    """Stands around Dynamo's conversion of each frame of a Program."""

    def __init__(self, frame_hook: FrameHook, passes: Sequence[Any], options: object) -> None:
        """`options` are the others of the Program."""
        self._hook, self._passes, self._options = frame_hook, passes, options
        # The backend sets it.
        self.reach: traces.Reach | None = None

    def may_restore(self) -> bool:
        """A guess, before any call: whether a trace of this model has ever been stored."""
        return is_enabled() and cache.last_used(self._mark()) > 0

    def _mark(self) -> str:
        return "seen" + cache.digest(
            repr((self._hook.name, self._hook.place, key_of(self._passes)))
        )

    def __call__(self, frame: Any, hooks: Any, convert: Callable[[], Any]) -> Any:
        if frame.f_code not in self._hook.entries or not is_enabled():
            return convert()
        try:
            key = self._key(frame)
        except NotStorable as reason:
            LOG.info("%s is traced at each start, since %s", self._hook.name, reason)
            return convert()
        if restored := self._restore(key, frame, hooks):
            return restored
        known = len(self._hook.graphs)
        with watching.watching() as watched:
            converted = convert()
        try:
            with timed("storing"):
                self._store(key, frame, converted, watched, self._hook.graphs[known:])
        except NotStorable as reason:
            LOG.info("%s is traced at each start, since %s", self._hook.name, reason)
        return converted

    def _key(self, frame: Any) -> tuple[str, ...]:
        return self._setting(frame), environment_key(), repr(sorted(history_of(frame).items()))

    def _setting(self, frame: Any) -> str:
        """It has to be the same after the trace, as the environment has for the artifact."""
        if internals.in_transform():
            raise NotStorable("it is called under a transform")
        if (passes := key_of(self._passes)) is None:
            raise NotStorable("a pass may depend on anything")
        modules = CALL.model.modules() if isinstance(CALL.model, nn.Module) else ()
        # Only to spread models over the cache. The guards decide whether an entry fits.
        model = self._hook.name, self._hook.place, sum(1 for _ in modules)
        state = frame.f_code.co_firstlineno, passes, self._options, settings.of_tracing()
        return repr((model, state))

    def _restore(self, key: tuple[str, ...], frame: Any, hooks: Any) -> Any:
        for slot in _slots(key):
            try:
                if (data := cache.load(slot, counts_as_use=False)) is not None:
                    converted = self._restore_from(pickle.loads(data), frame, hooks)
                    cache.note_use(slot)
                    cache.note_use(self._mark())
                    return converted
            except (Changed, ImportError) as reason:
                LOG.debug("a stored trace of %s does not fit: %s", self._hook.name, reason)
        return None

    def _restore_from(self, record: _Record, frame: Any, hooks: Any) -> Any:
        stored, fallbacks = record.frame, self._hook.fallbacks
        values, built = stored.checked(frame, hooks)
        with guards.revisiting(visit := stored.revisit(frame, values)):
            binding = ModelBinding(None, visit.examples, is_lowered=True)
        binding.name_loose_parameters(record.loose_names)
        binding.close(has_failed=False)
        if binding.all_names != record.names:
            raise Changed("a module or a weight has another name")
        graph = RestoredGraph(self._passes, fallbacks, record.place, binding)
        with timed("graph") as graph.timing, timed("loading"):
            if (found := load_artifact(record.artifact_key)) is None:
                raise Changed("its artifact is no longer in the cache")
        graph.take(found[0])
        graph.calling, graph.before_passes, graph.skipped = record.calling, found[1], _SKIPPED
        self._hook.graphs.append(graph)
        return stored.calling(self._hook.runner_for(graph), frame, values, built)

    def _store(
        self, key: tuple[str, ...], frame: Any, converted: Any, watched: Any, graphs: Sequence[Any]
    ) -> None:
        reach = self.reach
        if len(graphs) != 1 or reach is None or not traces.is_one_graph(converted):
            raise NotStorable("it is not one graph")
        (graph,) = graphs
        if graph.artifact_key is None:
            raise NotStorable("its passes have to run")
        if graph.calling.subclasses is not None:
            raise NotStorable("its graph has a subclass of Tensor")
        if graph.calling.bound:
            raise NotStorable("its graph holds a tensor")
        functions = *watching.functions_of(graph.traced), *watched.called.values()
        watched.queries.append(helpers.query_about(functions))
        stored, binding = StoredFrame.of(frame, converted, watched, reach), graph.binding
        names = binding.all_names, binding.loose_names
        data = pickling.dumps(
            _Record(stored, graph.artifact_key, graph.calling, graph.place, *names)
        )
        if self._setting(frame) != key[0]:
            raise NotStorable("a setting has changed during the compilation")
        cache.store(min(_slots(key), key=cache.last_used), data)
        cache.store(self._mark(), b"")


def _slots(key: tuple[str, ...]) -> list[str]:
    """The one that was used last comes first."""
    whole = cache.digest(repr(key))
    return sorted((f"{whole}-{x}" for x in range(_SLOTS)), key=cache.last_used, reverse=True)
