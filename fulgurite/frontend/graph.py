"""One graph of a Program: compiled, or run in eager for a reason that it keeps.

Calling one needs nothing of the compiler, so that is imported only where it is used.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from types import CodeType
from typing import TYPE_CHECKING, Any

import attrs
import torch

from fulgurite import torch_internals as internals
from fulgurite.frontend import eager
from fulgurite.frontend.binding import ModelBinding
from fulgurite.frontend.fallbacks import Fallbacks, Kind
from fulgurite.ir.errors import Location
from fulgurite.runtime.artifact import Artifact
from fulgurite.runtime.exchange import Exchange
from fulgurite.runtime.functions import FailedWithoutEffect
from fulgurite.runtime.generators import GeneratorStates
from fulgurite.runtime.rng import RngChoice
from fulgurite.runtime.subclasses.convention import SubclassCall, SubclassConvention
from fulgurite.runtime.timing import Phase
from fulgurite.torch_internals.dispatcher import recurs

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp
    from xdsl.passes import ModulePass

    from fulgurite.frontend.transformed import Around
    from fulgurite.pipelines.executable import Executable


class Restart(Exception):
    """The call failed, as it does in eager, and has changed nothing. The message says how."""

    def __init__(self, reason: str, unconfirmed: BaseException | None = None) -> None:
        """`unconfirmed` is the graph's error, if eager has yet to show that it fails too."""
        super().__init__(reason)
        self.unconfirmed = unconfirmed


@attrs.frozen
class Calling:
    """What lies between the inputs that Dynamo gives, and a run of @main."""

    # The last arguments of @main, which are the same tensors at every call.
    bound: Sequence[torch.Tensor]
    # The inputs that arrive as a tensor, and that @main takes as a float.
    boxed: Sequence[int]
    rng_choice: RngChoice | None
    # Those whose generators it uses.
    devices: Sequence[torch.device]
    # False if running the graph again would repeat the effects of a custom op.
    can_replay: bool
    subclasses: SubclassConvention | None = None
    # Whether a pass has added parameters.
    has_added: bool = False
    # For a graph with the calls of a training step.
    exchange: Exchange | None = None


class Graph:
    calling: Calling
    timing: Phase
    before_passes: Callable[[], "ModuleOp"]

    def __init__(
        self,
        passes: Sequence["ModulePass"],
        fallbacks: Fallbacks,
        place: Location | None,
        binding: ModelBinding,
    ) -> None:
        self.passes, self._fallbacks, self.binding = passes, fallbacks, binding
        self.artifact: Artifact | None = None
        self._executable: Executable | None = None
        # Why the whole graph runs in eager, if it does.
        self.eager_reason: str | None = None
        # The line that is the cause of that, or else the graph's first.
        self.place = place
        self.is_unsound = False
        # Whether nothing ran before it, so that its caller can start over.
        self.may_restart = False
        # The function that it is from. The frame hook sets it.
        self.code: CodeType | None = None
        # What Dynamo took for the frame. The frame hook sets it.
        self.dynamo_seconds = 0.0
        # The line at which Dynamo ended it early, and why.
        self.graph_break: tuple[str, str] | None = None
        # The caller's transforms, under which it is compiled for each use.
        self.around: Around | None = None
        # What a warm start has spared it: "passes", or "Dynamo" too.
        self.skipped: tuple[str, ...] = ()

    def take(self, artifact: Artifact) -> None:
        note = functools.partial(self._fallbacks.note, Kind.DERIVED, place=self.place)
        self.artifact, self._executable, artifact.on_replay.hear = artifact, None, note

    @property
    def executable(self) -> "Executable | None":
        if self._executable is None and self.artifact is not None:
            from fulgurite.pipelines.executable import executable_of

            self._executable = executable_of(self.artifact)
        return self._executable

    @executable.setter
    def executable(self, executable: "Executable | None") -> None:
        self._executable, self.artifact = executable, executable and executable.artifact

    @property
    def captured(self) -> "ModuleOp":
        """A copy of the module as it was before any pass."""
        self._require_module()
        return self.before_passes().clone()

    @property
    def ir(self) -> "ModuleOp":
        """A snapshot of the module."""
        return self._require_module().clone()

    @property
    def weights(self) -> dict[str, torch.Tensor]:
        """The parameters and buffers that it takes, by their names in the model."""
        return self.binding.weights

    def _require_module(self) -> "ModuleOp":
        if self.executable is None:
            raise ValueError(f"this graph has no IR, since it runs in eager: {self.eager_reason}")
        return self.executable.module

    def __str__(self) -> str:
        if self.executable is None:
            return f"// Runs in eager: {self.eager_reason}\n"
        from fulgurite.dialects.text import format_module

        return format_module(self.executable.module)

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        if (artifact := self.artifact) is None:
            return self._in_eager(inputs, None)
        calling = self.calling
        arguments, runner = [*inputs, *calling.bound], self.around or artifact
        if exchange := calling.exchange:
            if reason := exchange.obstacle(arguments):
                if self._may_go_on_in_eager:
                    raise Restart(reason)
                return self._in_eager(inputs, reason)
            arguments += exchange.fetched(arguments)
        if calling.subclasses is not None:
            runner = SubclassCall(calling.subclasses, arguments, artifact, self._again_in_eager)
            if reason := runner.refusal():
                return self._in_eager(inputs, reason)
            arguments = runner.arguments
        if calling.has_added:
            arguments += self.binding.added()
        if not self.around and (reason := _unsound(artifact, arguments)):
            return self._in_eager(inputs, reason)
        for index in calling.boxed:
            arguments[index] = arguments[index].item()
        if calling.rng_choice is not None:
            calling.rng_choice.note()
        states = GeneratorStates(calling.devices) if calling.devices else None
        try:
            results = runner.run([*arguments] if exchange else arguments)
        except FailedWithoutEffect as failure:
            error = failure.__cause__
        else:
            return exchange.finish(arguments, results) if exchange else results
        assert error is not None
        if calling.can_replay and not isinstance(error, torch.OutOfMemoryError) and recurs(error):
            self._replay(inputs, states or GeneratorStates(()), error)
        raise error

    @property
    def _may_go_on_in_eager(self) -> bool:
        return self.may_restart and not self._fallbacks.are_refused

    def _in_eager(self, inputs: Sequence[Any], reason: str | None) -> Sequence[Any]:
        """`reason` is for this call alone."""
        raise NotImplementedError

    def _again_in_eager(self, inputs: Sequence[Any], reason: str) -> Sequence[Any]:
        """In the middle of backward."""
        raise NotImplementedError

    def groups_unlike_eager(self) -> Collection[str]:
        """The process groups of its collectives, if its backward has others than eager's."""
        return ()

    def _replay(self, inputs: Sequence[Any], states: GeneratorStates, error: BaseException) -> None:
        """Raise eager's own exception, after the writes that come before it in eager."""
        raise NotImplementedError


def _unsound(artifact: Artifact, inputs: Sequence[Any]) -> str | None:
    """What Dynamo's guards let through, and the module cannot handle."""
    if internals.in_transform():
        return "it was called under a torch.func transform or forward-mode differentiation"
    if writes := artifact.convention.writes:
        if any(
            tracked and eager.writes_to_leaf(inputs[index]) for index, tracked in writes.items()
        ):
            return "it writes to a leaf that requires grad"
        if not torch.is_inference_mode_enabled() and any(inputs[x].is_inference() for x in writes):
            return "it writes to a tensor that was made under inference_mode"
        if eager.any_overlap(inputs, writes):
            return "it writes to an input that overlaps another"
    return None
