"""Pipelines: what can stand in one, and running one."""

import functools
from collections.abc import Callable, Iterable
from typing import TypeAlias

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fulgurite import passes, targets
from fulgurite.capture.expansions import require_whole
from fulgurite.dialects import mem
from fulgurite.dialects.fusion.ahead import is_building_ahead
from fulgurite.dialects.text import TorchContext
from fulgurite.dialects.torch import outlining
from fulgurite.dialects.torch.custom import gradients
from fulgurite.ir import definitions, foreign, functions
from fulgurite.ir.errors import Diagnostic, PassFailed, Unsupported, suggest
from fulgurite.ir.remarks import remarks_by
from fulgurite.ir.verifier import Verifier
from fulgurite.passes.autodiff.mirroring import apply_to_both
from fulgurite.passes.inlining import nested_op
from fulgurite.passes.memory.bufferize import Bufferize, unbufferize
from fulgurite.pipelines import stock
from fulgurite.pipelines.contracts import (
    check_established,
    check_matched,
    check_required,
    paths_checked,
)
from fulgurite.pipelines.registry import BUILT_IN
from fulgurite.pipelines.syntax import parse_passes
from fulgurite.runtime.timing import timed

Pipeline: TypeAlias = str | ModulePass | type[ModulePass] | Iterable["Pipeline"]


def parse_pipeline(pipeline: Pipeline) -> tuple[ModulePass, ...]:
    """The passes of a pipeline, with `default` written out. Raises `ValueError`."""
    if isinstance(pipeline, type) and issubclass(pipeline, ModulePass):
        pipeline = pipeline()
    if isinstance(pipeline, passes.Default):
        return tuple(pipeline.passes())
    if isinstance(pipeline, ModulePass):
        return (stock.guarded(pipeline),)
    if isinstance(pipeline, str):
        pipeline = parse_passes(pipeline)
    elif not isinstance(pipeline, Iterable):
        raise TypeError(
            f"a pipeline is a string, a pass or a list of those, got {pipeline!r}; to make a pass "
            "of a function, use fulgurite.rewrite or fulgurite.module_pass"
        )
    return tuple(step for part in pipeline for step in parse_pipeline(part))


def insert_pass(
    step: Pipeline,
    *,
    before: str | None = None,
    after: str | None = None,
    into: Pipeline = "default",
) -> list[ModulePass]:
    """The passes of `into`, with `step` before or after the first one of that name."""
    if (before is None) == (after is None):
        raise TypeError("insert_pass needs either before= or after=")
    steps, name = list(parse_pipeline(into)), str(before or after)
    if name not in (names := list(map(name_of, steps))):
        raise ValueError(
            f"the pipeline has no pass {name!r}; {suggest(name, dict.fromkeys(names))}"
        )
    index = names.index(name) + (after is not None)
    return [*steps[:index], *parse_pipeline(step), *steps[index:]]


def name_of(step: ModulePass) -> str:
    return getattr(step, "name", type(step).__name__)


def keeps_values(step: ModulePass) -> bool:
    """Whether the pass changes nothing but rounding. Ours do not, and another has to say so."""
    return type(step) in BUILT_IN.values() or getattr(step, "keeps_values", False)


def run_pipeline(
    module: ModuleOp,
    pipeline: Pipeline,
    after_each: Callable[[ModulePass], None] | None = None,
) -> None:
    """Rewrite `module` in place, verifying it after every pass.

    `after_each` is called with the pass that has just run. A `Checker` fits there.
    """
    context, verifier = TorchContext(), Verifier(module)
    was_bufferized, has_definitions = False, definitions.has_definitions(module)
    steps = parse_pipeline(pipeline)
    if is_building_ahead() and (lower := next((x for x in steps if type(x) is passes.Lower), None)):
        targets.announce(lower.target, functions.bodies(module))
    for step in steps:
        is_ours, doing = type(step) in BUILT_IN.values(), "in"
        try:
            if mem.is_bufferized(module) and Bufferize.name not in getattr(step, "requires", ()):
                unbufferize(module)
                was_bufferized = True
            if not is_ours:  # It may choose ops by their modules, or weights by their names.
                outlining.inline_layers(module)
            check_required(step, module)
            with (
                timed(name_of(step)),
                remarks_by(name_of(step)),
                paths_checked(name_of(step), module),
            ):
                if is_ours:
                    _apply_ours(step, context, module)
                elif keeps_values(step):
                    step.apply(context, module)
                else:
                    apply_to_both(functools.partial(step.apply, context), module)
            if has_definitions and not mem.is_bufferized(module):
                definitions.place_after_definitions(module)
            foreign.unwrap_all(module)
            check_matched(step, module)
            doing = "after"
            with timed("verify"):
                verifier.run(thorough=not is_ours)
            check_established(step, module)
        except Diagnostic as error:
            error.message += f"\n  {doing} pass '{name_of(step)}'"
            raise
        except Unsupported as error:
            if is_ours:
                raise
            # As it is, it would send the graph to eager, and the pass would seem to have run.
            raise PassFailed(f"{error}\n  in pass '{name_of(step)}'") from error
        if after_each is not None:
            after_each(step)
    if was_bufferized and not mem.is_bufferized(module) and not nested_op(module):
        run_pipeline(module, Bufferize())


def _apply_ours(step: ModulePass, context: TorchContext, module: ModuleOp) -> None:
    """It must not fold or merge an op that has a user's rule, as if that were PyTorch's."""
    foreign.wrap_all(module)
    rules = gradients.rules_of_the_process()
    require_whole(module, [rule.operator for rule in rules if not rule.keeps_values])
    gradients.tie(module, rules)
    step.apply(context, module)
    # After `autodiff` no rule has anything left to do, not even that of an earlier pass.
    gradients.untie(module, None if isinstance(step, passes.Autodiff) else rules)
