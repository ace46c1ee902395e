"""`lower`, and the `Program` that it gives."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, overload

import attrs
from torch import nn
from torch.export import ExportedProgram

from fulgurite.frontend.dynamo import CompileOptions, Frontend
from fulgurite.frontend.fallbacks import FellBack
from fulgurite.frontend.from_export import module_of
from fulgurite.frontend.graph import Graph
from fulgurite.frontend.module_proxy import ModuleProxy
from fulgurite.frontend.pipeline import extended

# A warm start imports nothing of the compiler.
if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

    from fulgurite.explain import Explanation
    from fulgurite.pipelines import Pipeline


class Program:
    """A callable and a pipeline. Calling it compiles what has not been compiled yet."""

    def __init__(
        self, model: Callable[..., Any], options: CompileOptions, earlier: Frontend | None = None
    ) -> None:
        self._adopt(Frontend(model, options, earlier))

    def _adopt(self, frontend: Frontend) -> None:
        self._model_frontend = frontend

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._model_frontend.call(args, kwargs)

    def run_passes(self, pipeline: "Pipeline", *, check: bool = False) -> Self:
        """A new Program that also runs `pipeline`: a string, a pass, or a list of those.

        With `check`, each graph runs after every pass, and a pass that changes its results raises.
        """
        model, options = self._model_frontend.function, self._model_frontend.options
        passes = extended(options.passes, pipeline)
        options = attrs.evolve(options, passes=passes, check=check or options.check)
        return _program(model, options, self._model_frontend)

    @property
    def graphs(self) -> Sequence[Graph]:
        """What has been captured: a graph for each stretch between breaks, and each recompile."""
        return tuple(self._model_frontend.frame_hook.graphs)

    @property
    def ir(self) -> "ModuleOp":
        """A snapshot of the only graph's module."""
        if len(self.graphs) > 1:
            raise ValueError(f"there are {len(self.graphs)} graphs; use program.graphs[i].ir")
        if not self.graphs:
            raise ValueError(self._nothing_yet())
        return self.graphs[0].ir

    def explain(
        self, *, measure: Callable[[], object] | None = None, repeats: int = 3
    ) -> "Explanation":
        """What was fused and saved, what ran in eager, and what took time. See `explain`."""
        from fulgurite.explain import explain

        return explain(self, measure=measure, repeats=repeats)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the only graph, after its passes, and the weights to a file for `fulgurite.load`.

        What a file cannot hold raises a `Diagnostic`. If the model has a `save` of its own,
        `program.save` is that one, and this is `fulgurite.Program.save(program, path)`.
        """
        from fulgurite import saving  # Only saving needs safetensors.

        saving.save(self._model_frontend, path)

    def _nothing_yet(self) -> str:
        if reason := self._model_frontend.frame_hook.deferred:
            return f"nothing is captured until the first call, because of this: {reason}"
        return "nothing is captured yet: call the program, or give example inputs to lower()"

    def __str__(self) -> str:
        return (
            "// -----\n".join(map(str, self.graphs)) or f"// {self._nothing_yet().capitalize()}\n"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy compiles for itself, at its first call. Its model may refer back to it."""
        model, options = self._model_frontend.function, self._model_frontend.options
        return _blank, (type(self),), (model, attrs.evolve(options, example=None))

    def __setstate__(self, state: Any) -> None:
        self._adopt(Frontend(*state))


class ModuleProgram(Program, ModuleProxy):
    """A Program that is also its model: the same parameters, hooks, methods and `state_dict`."""

    def _adopt(self, frontend: Frontend) -> None:
        self._proxy_for(frontend)

    @property
    def save(self) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        is_the_models = hasattr(self._model_frontend.function, "save")
        return self.__getattr__("save") if is_the_models else super().save


def _program(
    model: Callable[..., Any], options: CompileOptions, earlier: Frontend | None = None
) -> Any:
    return (ModuleProgram if isinstance(model, nn.Module) else Program)(model, options, earlier)


def _blank(kind: type[Program]) -> Program:
    return object.__new__(kind)


@overload
def lower(
    model: nn.Module | ExportedProgram,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    fallback: bool = True,
) -> ModuleProgram: ...
@overload
def lower(
    model: Callable[..., Any],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    fallback: bool = True,
) -> Program: ...
def lower(
    model: Callable[..., Any] | ExportedProgram,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    fallback: bool = True,
) -> Program:
    """A Program for a module, a function or an `ExportedProgram`, with no passes yet.

    With example `args` or `kwargs` it is captured now, without running the model. Otherwise it is
    captured at its first call. `dynamic` and `fullgraph` mean what they do for `torch.compile`.
    With `fallback=False`, whatever would run in eager raises `FellBack` instead.
    """
    duck_sizing = not isinstance(model, ExportedProgram)
    if isinstance(model, ExportedProgram):
        # Its module checks every size, which makes those that were not exported as dynamic static.
        dynamic = True if dynamic is None and model.range_constraints else dynamic
        model = module_of(model)
    if not callable(model):
        raise TypeError(f"lower() takes a module or a function, got {type(model).__name__}")
    if args is not None and not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, such as (x,), got {type(args).__name__}")
    if isinstance(model, Program):
        from fulgurite.pipelines import keeps_values, name_of

        frontend = model._model_frontend
        if lost := [name_of(step) for step in frontend.options.passes if not keeps_values(step)]:
            raise FellBack(
                f"lower() starts over from the model, and would drop the pass '{lost[0]}'; "
                "to add passes to a Program, call its run_passes()",
                frontend.frame_hook.place,
            )
        model = frontend.function
    example = None if args is None and kwargs is None else (args or (), kwargs or {})
    options = CompileOptions(
        (), dynamic, fullgraph, example, fallback=fallback, duck_sizing=duck_sizing
    )
    return _program(model, options)
